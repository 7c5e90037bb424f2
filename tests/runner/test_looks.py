"""A live hold of long requests is judged while its load goes on."""

import json

import pytest

from tests.support.commands import bench

pytestmark = pytest.mark.load

RUN = "run continuous:model=synthetic-decoder,fixed_ms=50,per_item_ms=0.1 -p steady --output-tokens 20 --rate 25"


def only_hold(run):
    [path] = run.folder.glob("trials/*measured*/trial.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize("workers", [1, 2])
def test_the_load_ends_at_the_look_that_decides(tmp_path, workers):
    run = bench(f"{RUN} --slo tpot.p50<1s --workers {workers}", tmp_path)
    hold, requests = only_hold(run), run.table("requests")
    window_s = hold["timing"]["duration_s"]
    assert (run.exit_code, hold["rounds"], run.result["errors"]) == (0, 1, {})
    assert requests.phase.eq("measured").equals(requests.due_s.between(0, window_s, inclusive="left"))
    assert hold["scheduled_requests"] == run.result["requests"]["ok"]
    assert window_s < requests.due_s.max() < 4 * window_s


def test_the_load_goes_on_unbroken_past_a_look_that_does_not(tmp_path):
    run = bench(f"{RUN} --slo itl.p50<1s --rounds 2", tmp_path)
    hold, requests = only_hold(run), run.table("requests")
    assert "so the hold goes on" in run.stderr
    assert (hold["rounds"], run.summary["checks"][0]["rounds"]) == (2, 2)
    assert requests.sent_s.sort_values().diff().max() < 1
    assert run.result["requests"]["ok"] == pytest.approx(25 * hold["timing"]["duration_s"], rel=0.15)
