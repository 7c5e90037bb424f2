"""A comparison of routing policies, on simulated replicas that run the real scheduler and its prefix cache."""

import pytest

from harness.report import statements
from harness.studies.compare import Compare
from tests.support.simulated import DECODER
from tests.support.simulated_fleet import Fleet, through_router


@pytest.mark.slow
def test_sticky_routing_wins_by_its_cache_in_one_round_at_the_default_rate():
    server = f"{DECODER},prefix_caching=true"
    study, digests = through_router(Compare, Fleet("round_robin"), Fleet("hash"), server=server, turns=4, rate=None)
    summary = study.judge(digests).summary
    assert summary.rankings[0].winner == "b"
    assert summary.design.load_s < 330
    assert not any(each.overloaded for each in summary.results)
    assert [each.cache.cause for each in summary.results] == ["routing", None]
    assert [each.target for each in summary.findings if each.code == "cache_misses"] == ["a"]
    assert any(each.startswith("The cause is the prefix cache") for each in statements.of_summary(summary))
