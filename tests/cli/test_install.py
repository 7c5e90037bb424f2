"""Tests the built wheel in a new environment outside the checkout, under awkward conditions."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.wheel

BRIEF = ["--duration", "1", "--warmup", "0.2", "--rounds", "1", "--rate", "20", "--json"]
PYTHON = os.environ.get("BATCHLENS_TEST_PYTHON", sys.executable)


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Install from a copy of the tracked files, so that untracked files cannot hide one that the wheel lacks."""
    home = tmp_path_factory.mktemp("install") / "with spaces é"
    for name in call("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        (home / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, home / "source" / name)
    call(PYTHON, "-m", "venv", home / "venv")
    pip = [home / "venv/bin/python", "-m", "pip"]
    call(*pip, "wheel", "--no-deps", "--wheel-dir", home, home / "source")
    call(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *home.glob("*.whl"))
    shutil.rmtree(home / "source")
    yield home / "venv/bin"
    shutil.rmtree(home)


@pytest.fixture
def project(tmp_path):
    """A user's folder whose files shadow every name that batchlens or Locust uses."""
    folder = tmp_path / "my project"
    for name in ("harness/__init__.py", "profiles/__init__.py", "targets/__init__.py", "locustfile.py", "locust.py"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("raise SystemExit('shadowed')")
    (folder / "locust.conf").write_text("headless = nonsense\nusers = 999")
    return folder


def served(output):
    return [
        (each["target"], each["requests"]["failed"], each["requests"]["ok"] > 5)
        for each in json.loads(output)["results"]
    ]


def test_compare_runs_on_the_torch_model(installed, project):
    output = call(installed / "bench", "compare", "none", "continuous", *BRIEF, cwd=project)
    assert served(output) == [("none", 0, True), ("continuous", 0, True)]
    assert len(list(project.glob("reports/*/report.html"))) == 1


def test_both_names_give_the_version_and_the_licence_ships(installed):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert {call(installed / name, "--version") for name in ("bench", "batchlens")} == {f"batchlens {version}\n"}
    [licence] = installed.parent.glob("lib/*/site-packages/batchlens-*/licenses/LICENSE")
    assert "Apache License" in licence.read_text()


def test_every_file_of_the_packages_ships(installed):
    [site] = installed.parent.glob("lib/*/site-packages")
    tracked = call("git", "ls-files", "harness", "targets", "profiles", cwd=ROOT).splitlines()
    assert tracked and [name for name in tracked if not (site / name).exists()] == []


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_on_one_core(installed, project):
    one = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    output = call(*one, installed / "bench", "run", "dynamic", "--model", "synthetic", *BRIEF, cwd=project)
    assert served(output) == [("dynamic", 0, True)]


def test_without_affinity_as_on_macos(installed, project, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nos.__dict__.pop('sched_getaffinity', 0), os.__dict__.pop('sched_setaffinity', 0)"
    )
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = call(installed / "bench", "run", "dynamic", *BRIEF, "--out", "out", cwd=project, env=variables)
    [target] = json.loads((project / "out/manifest.json").read_text())["targets"]
    assert served(output) == [("dynamic", 0, True)]
    assert set(target["settings"]["cores"].values()) == {None}


def test_a_url_never_imports_torch(installed, project, tmp_path, truth_server):
    (tmp_path / "torch.py").write_text("import os\nos._exit(99)")
    variables = os.environ | {"PYTHONPATH": str(tmp_path)}
    output = call(installed / "bench", "run", f"it={truth_server()}", *BRIEF, cwd=project, env=variables)
    assert served(output) == [("it", 0, True)]


def test_the_api_works_beside_a_users_own_profiles(installed, tmp_path):
    (tmp_path / "profiles.py").write_text("")
    code = "import harness; outcome = harness.run('none', model='synthetic', rate=20, requests=10)"
    code += "; print(outcome.summary.results[0].requests.ok)"
    assert call(installed / "python", "-c", code, cwd=tmp_path) == "10\n"


def test_the_light_project_is_the_whole_one_without_torch():
    whole, light = (tomllib.loads((ROOT / name / "pyproject.toml").read_text()) for name in (".", "light"))
    kept = [each for each in whole["project"]["dependencies"] if not each.startswith(("torch", "numba", "nvidia"))]
    assert [each.removesuffix(",<24") for each in light["project"]["dependencies"]] == kept
    assert all(light["project"][key] == whole["project"][key] for key in ("name", "version", "scripts"))
    for extra in ("grpc", "hub", "otlp"):
        assert light["project"]["optional-dependencies"][extra] == whole["project"]["optional-dependencies"][extra]
    assert light["tool"]["setuptools"]["package-data"] == whole["tool"]["setuptools"]["package-data"]
