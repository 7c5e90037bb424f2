"""What a release promised: stored results still open, and public names are still there.

The files under released/ only ever grow. A failure here is a break of a user's program or of their stored results.
"""

import inspect
import json
import re
import shutil
import tomllib

import msgspec
import pandas as pd
import pytest
import typer.main
from pytest import approx

import harness
import targets.policies
from harness.analysis.findings import RULES
from harness.cli.main import app
from harness.cli.report import rebuild
from harness.endpoints.spec import Spec
from harness.plan.manifest import profile_info
from harness.servers.metrics_table import MetricsTable
from harness.settings import Plan
from harness.store.folder import TABLES, ResultsFolder
from harness.traffic.catalog import built_in_profiles
from harness.traffic.profile import ProfileSettings
from targets.batch_log import Page, Record
from targets.keys import keys_of
from targets.models.options import BUILT_IN, options_of
from targets.server.routes import Routes
from targets.settings import MODES, CommonKeys
from tests.support.commands import bench
from tests.support.paths import ROOT
from tests.support.traffic import workload

RELEASED = ROOT / "tests/released"
FOLDERS = sorted(RELEASED.glob("format-*/*"))
MESSAGES = ("message", "advice", "reason")
CORRECTED = ("queue_depth_mean", "queue_depth_p99", "queue_depth_max")
"""Release 1.0 read the queue just after each batch had emptied it."""
NEWER_FINDINGS = ("largest_part", "long_requests")
INTERVALS = ("low", "high", "needed_rounds", "needed_requests")
FROM_PAIRS = ("ratio", "outcome", "winner", "groups", "leaders", "is_shared")
TOLERANCE_FIGURES = ("value", "baseline_value", "candidate_value", "verdict", "rounds")
"""Format 1 averaged the rounds' own ratios, and format 2 divides the figures of all rounds together."""
CLOSED_LOOP_RATES = ("throughput_rps", "inputs_per_s", "output_tokens_per_s", "cost")
"""A sweep had a rule of its own for these, which gave nearly the same."""
POOLED_WITH_SLICES = (
    *("duration_s", "rounds", "requests", "offered_rps", "throughput_rps", "inputs_per_s", "output_tokens"),
    *("output_tokens_per_s", "latency_ms", "ttft_ms", "send_lag_ms"),
)


def paths_in(kind, prefix=""):
    if isinstance(kind, msgspec.inspect.StructType):
        return [each for field in kind.fields for each in paths_in(field.type, f"{prefix}{field.encode_name}.")]
    inner = getattr(kind, "types", None) or [getattr(kind, "item_type", None) or getattr(kind, "value_type", None)]
    return [each for one in filter(None, inner) for each in paths_in(one, prefix)] or [prefix[:-1]]


def members(module):
    for name in module.__all__:
        thing = getattr(module, name)
        yield name
        if inspect.isfunction(thing):
            yield from (
                f"{name}({position}:{each})" for position, each in enumerate(inspect.signature(thing).parameters)
            )
        elif inspect.isclass(thing):
            own = [*vars(thing), *getattr(thing, "__annotations__", ())]
            yield from (f"{name}.{each}" for each in own if not each.startswith("_"))


def public_names():
    commands = typer.main.get_command(app).commands
    formats = {"summary": harness.Summary, "target_file": Spec, "profile_file": ProfileSettings}
    formats |= {"metrics_table": MetricsTable, "batch_log": Page[Record]}
    formats |= {f"{name}_table": kind for name, kind in TABLES.items() if name != "metrics"}
    formats |= {"scraped_table": TABLES["metrics"]}
    keyed = {**MODES, **{model: options_of(model) for model in BUILT_IN}, "any": CommonKeys}
    names = {
        "flags": [
            f"{name} {flag}"
            for name, command in commands.items()
            for each in command.params
            for flag in each.opts + each.secondary_opts
            if flag.startswith("-")
        ],
        "harness": members(harness),
        "policies": members(targets.policies),
        "keys": [*keyed, *(f"{name}:{key}" for name, each in keyed.items() for key in keys_of(each))],
        "profiles": built_in_profiles(),
        "routes": [f"{min(each.methods)} {each.path}" for each in Routes([], None, None).app().routes],
        "findings": [rule.__name__ for rule in RULES],
        **{name: paths_in(msgspec.inspect.type_info(kind)) for name, kind in formats.items()},
    }
    return {kind: sorted(set(each)) for kind, each in names.items()}


def test_no_public_name_is_gone_and_each_new_one_is_pinned():
    pinned, present = tomllib.loads((RELEASED / "names.toml").read_text()), public_names()
    for kind in pinned | present:
        assert set(pinned[kind]) - set(present[kind]) == set(), "these were released: bring them back"
        assert set(present[kind]) - set(pinned[kind]) == set(), "add these to released/names.toml"


def test_a_file_keeps_the_digest_that_stored_baselines_know_it_by(tmp_path):
    row = {"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [1, 2], "class": "é", "prompt": "Hi"}
    (path := tmp_path / "t.jsonl").write_text("\n".join(json.dumps(row | {"timestamp": at}) for at in (0, 0, 3000)))
    loads = [workload(path), workload("steady", rate_rps=1, prompts=str(path))]
    digests = [profile_info(each, Plan()).settings["file_digest"] for each in loads]
    assert digests == ["69f350630465cbc7", "69d87d56215343f1"]


def holds(new, old, changed=()):
    """Whether `new` has every field of `old` with the same value, but for `changed`. Messages may be reworded."""
    if isinstance(old, dict):
        free = (*MESSAGES, *CORRECTED, *changed)
        if old.get("loop") == "closed" or "on_frontier" in old:
            rates = {key: old[key] for key in CLOSED_LOOP_RATES if old.get(key)}
            if any(new[key] != approx(value, rel=0.001) for key, value in rates.items()):
                return False
            free = (*free, *rates)
        return all(key in new and (key in free or holds(new[key], old[key], changed)) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(holds(*pair, changed) for pair in zip(new, old, strict=True))
    return new == approx(old) if isinstance(old, float) else new == old


def is_ratio_of_results(comparison, results):
    name, _, percentile = comparison["metric"].partition(".")
    own = {each["target"]: each[f"{name}_ms"] for each in results if each["profile"] == comparison["profile"]}
    before, after = (own[comparison[side]][percentile] for side in ("baseline", "candidate"))
    return comparison["ratio"] == approx(after / before, rel=0.003)


def counterpart(old, among, *keys):
    [found] = (each for each in among if all(each[key] == old[key] for key in keys))
    return found


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(RELEASED / "format-1" / name, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_released_folder_opens_whole(folder, tmp_path):
    rebuild([copy := shutil.copytree(folder, tmp_path / "out")])
    new, old = (json.loads((each / "summary.json").read_text()) for each in (copy, folder))
    unknown_then = {*NEWER_FINDINGS} - {each["code"] for each in old["findings"]}
    new["findings"] = [each for each in new["findings"] if each["code"] not in unknown_then]
    is_sliced = folder.name == "sliced-gate"
    assert (old.pop("format"), new["format"]) == (1, 2)
    assert old.pop("verdict") == (new["earlier_verdict"] if is_sliced else new["verdict"])
    assert is_sliced or new["earlier_verdict"] is None
    assert holds(new["results"], old.pop("results"), POOLED_WITH_SLICES if is_sliced else ())
    assert holds(new["rankings"], old.pop("rankings"), INTERVALS + FROM_PAIRS)
    for each in old.pop("comparisons"):
        today = counterpart(each, new["comparisons"], "candidate", "profile", "metric")
        assert holds(today, each, INTERVALS + FROM_PAIRS)
        assert is_ratio_of_results(today, new["results"])
    for each in old.pop("checks"):
        today = counterpart(each, new["checks"], "target", "profile", "rule")
        assert holds(today, each, INTERVALS + (TOLERANCE_FIGURES if each["unit"] in ("ratio", "points") else ()))
    for capacity in new["capacity"]:
        for point in capacity["curve"]:
            point["missed"] = point["missed"] or point["unproven"]
    if is_sliced:  # Noise no longer drops a check.
        assert {each.partition(":")[0] for each in old.pop("not_gated")} < {each["rule"] for each in new["checks"]}
    assert holds(new, old, ["caveats"])


@pytest.mark.slow
def test_the_results_of_a_sliced_gate_are_those_of_its_holds_and_slices_together(stored):
    folder = stored("sliced-gate")
    for result in rebuild([folder]).summary.results:
        paths = [
            path
            for kind in ("round", "sliced")
            for path in folder.glob(f"trials/*-{result.target}-*{kind}*/requests.parquet")
        ]
        measured = pd.concat(map(pd.read_parquet, paths)).query("phase == 'measured'")
        latencies_ms = (measured.last_output_s - measured.due_s) * 1000
        assert (result.rounds, result.requests.ok) == (len(paths), len(measured))
        assert result.output_tokens == measured.output_tokens.sum()
        assert result.latency_ms.mean == approx(latencies_ms.mean())
        assert result.latency_ms.p50 == approx(latencies_ms.quantile(0.5, "lower"), rel=0.002)


@pytest.mark.slow
def test_a_folder_that_is_judged_differently_today_gives_both_verdicts_and_keeps_its_summary(stored, tmp_path):
    folder = stored("sliced-gate")
    earlier = (folder / "summary.json").read_bytes()
    for out in (tmp_path / "before", None, None, tmp_path / "after"):
        outcome = rebuild([folder], out)
        assert (outcome.summary.earlier_verdict, outcome.verdict, outcome.exit_code) == ("inconclusive", "fail", 1)
        assert (outcome.folder / "summary.format-1.json").read_bytes() == earlier
        for text in (outcome.text, *((outcome.folder / name).read_text() for name in ("report.md", "report.html"))):
            assert "An earlier release gave these trials INCONCLUSIVE" in " ".join(text.split())


def test_a_released_summary_is_that_of_its_records():
    folder = RELEASED / "format-1/gate"
    for result in json.loads((folder / "summary.json").read_text())["results"]:
        records = pd.concat(map(pd.read_parquet, folder.glob(f"trials/*-{result['target']}-*round*/requests.parquet")))
        measured = records[records.phase == "measured"]
        assert result["requests"]["ok"] == len(measured) > 0
        assert result["latency_ms"]["mean"] == approx((measured.last_output_s - measured.due_s).mean() * 1000)


@pytest.mark.parametrize("name", ["manifest.json", "trial.json", "requests.parquet", "batches.parquet"])
def test_a_file_that_is_cut_short_is_named_and_nothing_is_overwritten(stored, name):
    folder = stored("gate")
    path, summary = min(folder.rglob(name)), (folder / "summary.json").read_bytes()
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(harness.InputError, match=f"{re.escape(str(path))} is .*cut short"):
        rebuild([folder])
    assert (folder / "summary.json").read_bytes() == summary


@pytest.mark.load
def test_a_strangers_folder_runs_nothing_and_writes_nowhere_else(stored, tmp_path):
    folder, canary, mine = stored("gate"), tmp_path / "ran", tmp_path / "mine.txt"
    (policy := folder / "policy.py").write_text(f"open({str(canary)!r}, 'w')")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["arguments"] = ["run", f"{policy}:P", f"$(touch {canary})"]
    manifest["settings"]["model"] = manifest["settings"]["tokenizer"] = str(folder)
    for target in manifest["targets"]:
        target["settings"] |= {"mode": f"{policy}:P", "start": {"command": ["touch", str(canary)]}}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    mine.write_text("mine")
    for name in ("report.html", "summary.json.part"):
        (folder / name).symlink_to(mine)
    lines = ["report out", "report out out --out two", "report out --out copy", "report out --perfetto 1"]
    lines += ["gate out:old out:new --out stored", "gate out:old none --model synthetic-decoder --out live"]
    assert all(bench(line, tmp_path).exit_code in (0, 1, 3) for line in lines)
    assert not canary.exists()
    assert mine.read_text() == "mine"


def test_trials_stored_without_a_role_get_theirs_from_their_kind_and_round():
    trials = ResultsFolder(RELEASED / "format-1/saturating").read_trials()
    roles = {folder.path.name.rpartition("-")[2]: each.info.role for folder, each in trials.items()}
    saturating, measured = (
        dict.fromkeys(["probe1", "probe2"], "saturating"),
        dict.fromkeys(["round1", "round2"], "measured"),
    )
    assert roles == {"probe": "probe", **saturating, **measured}


def test_a_folder_of_an_unknown_command_asks_for_an_upgrade(stored):
    manifest = stored("compare") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"command": "later"}))
    with pytest.raises(harness.InputError, match=r"`bench later`.*upgrade"):
        rebuild([manifest.parent])
