"""The files that other programs read, against those programs' rules."""

import re

from harness.endpoints.target_file import read_target_file
from harness.servers.catalog import server_named
from tests.support.paths import ROOT

FIRST_ON_NODE_24 = {"checkout": 5, "setup-python": 6, "upload-artifact": 6}
WORKFLOW = ROOT / "examples/ci/github.yml"


def test_the_workflows_actions_run_on_node_24():
    versions = dict(re.findall(r"uses: actions/([\w-]+)@v(\d+)", WORKFLOW.read_text()))
    assert [name for name, version in versions.items() if int(version) < FIRST_ON_NODE_24[name]] == []
    assert versions.keys() == FIRST_ON_NODE_24.keys()


def test_the_image_installs_its_packages_where_there_is_a_compiler_and_ships_none():
    _, *stages = re.split(r"(?m)^FROM ", (ROOT / "deploy/Dockerfile").read_text())
    installing = [stage.split()[0] for stage in stages if "pip install" in stage]
    assert installing == ["python:3.11"]
    assert stages[-1].split()[0] == "python:3.11-slim"


def test_the_sleep_example_has_all_that_vllm_needs():
    start = read_target_file(ROOT / "examples/targets/vllm-sleep.toml", {}).start
    assert start.environment["VLLM_SERVER_DEV_MODE"] == "1"
    assert "--enable-sleep-mode" in start.command
    assert start.command[start.command.index("--kv-cache-memory-bytes") + 1] == 8_000_000_000
    assert (start.pause, start.resume) == ("/sleep?level=1", "/wake_up")


def test_the_advice_for_vllms_cache_does_not_set_a_limit_that_would_shrink_it():
    advice = server_named("vLLM").advice["kv_pressure"]
    assert "Leave gpu_memory_utilization unset" in advice
