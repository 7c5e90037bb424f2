"""Tests of custom policies, which are loaded from a file or an entry point."""

import httpx
import pytest

from targets.settings import InputError
from tests.support.commands import serving
from tests.support.paths import ROOT
from tests.support.virtual_clock import deployment_of, jobs_of, new_scheduler, play

EXAMPLE = f"{ROOT}/examples/shortest_first.py:ShortestFirst"
FICKLE = """
from targets.policies import Gang, Policy
print("importing")

class Fickle(Policy):
    def __init__(self, max_batch_size=4, log=print, limit: int = None, **others):
        self.max_batch_size = max_batch_size

    def decide(self, state):
        return Gang(iter([state.waiting[0]] * state.waiting[0].prompt_tokens), 7)

class Sizeless(Policy):
    decide = None
"""


@pytest.fixture
def fickle(tmp_path):
    (tmp_path / "fickle.py").write_text(FICKLE)
    return tmp_path / "fickle.py"


def test_the_example_policy_serves_short_outputs_first_without_starving_long_ones():
    history = play(new_scheduler(EXAMPLE), jobs_of((0, 1, 50), (0, 1, 2), (0, 1, 3)))
    assert history.batches[0].requests == ["1", "2"]
    flood = [(number / 100, 1, 2) for number in range(300)]
    batches = play(new_scheduler(f"{EXAMPLE}:patience_ms=200"), jobs_of((0, 1, 50), *flood)).batches
    assert next(batch.start_s for batch in batches if "0" in batch.requests) == pytest.approx(0.21, abs=0.015)


def test_an_entry_point_is_a_mode_with_its_own_keys(fickle, monkeypatch):
    (metadata := fickle.parent / "fickle-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: fickle\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[batchlens.policies]\nfickle = fickle:Fickle\n")
    monkeypatch.syspath_prepend(fickle.parent)
    assert deployment_of("fickle:max_batch_size=9").new_policy().max_batch_size == 9


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("", "name the class"),
        (":Missing", "no attribute 'Missing'"),
        (":Gang", "subclass of targets.policies.Policy"),
        (":Sizeless", "must set max_batch_size"),
        (":Fickle:max_batch=1", "did you mean 'max_batch_size'"),
        (":Fickle:max_batch_size=many", "max_batch_size=many is not valid"),
    ],
)
def test_a_policy_that_cannot_be_used_is_bad_input(fickle, rest, message):
    with pytest.raises(InputError, match=message):
        deployment_of(f"{fickle}{rest}")


@pytest.mark.slow
def test_an_invalid_decision_returns_an_error_that_names_the_policy_and_the_server_keeps_serving(fickle):
    with serving(f"{fickle}:Fickle:model=synthetic") as url:
        faulty, fine = (httpx.post(f"{url}/v1/completions", json={"prompt": text}) for text in ("a b", "a"))
    assert faulty.status_code == 500
    assert faulty.json()["error"]["message"] == "policy Fickle chose a request twice"
    assert fine.status_code == 200
