"""One tenant's trouble fails only the rules that cover it."""

import pytest
from msgspec.structs import replace

from harness.store.records import TenantInfo
from tests.support.trials import evenly, summary_of, trial

LIMITED = {"error": "http_429", "hit_quota": True}


def verdict(slo, bulk, is_throttled=False, chat=None):
    tenants = [TenantInfo(name="chat", rate_rps=50), TenantInfo(name="bulk", rate_rps=50, is_throttled=is_throttled)]
    records = evenly(0.01, 240, tenant=lambda number: ("chat", "bulk")[number % 2])
    changes = {"chat": chat or {}, "bulk": bulk}
    records = [replace(each, **changes[each.tenant]) if int(each.id) % 4 < 2 else each for each in records]
    trials = [trial(records, round=number, tenants=tenants) for number in range(1, 6)]
    return summary_of(*trials, command="run", slos=[slo], rounds=5).verdict


@pytest.mark.slow
@pytest.mark.parametrize("bulk", [LIMITED, {"error": "http_429"}, {"error": "http_503"}, {"error": "timeout"}])
def test_a_tenant_that_no_rule_covers_may_be_refused_or_starved(bulk):
    assert verdict("latency.p95[tenant=chat]<1s", bulk) == "pass"
    assert verdict("latency.p95[tenant=bulk]<1s", bulk) == "fail"
    assert verdict("latency.p95<1s", bulk) == "fail"


@pytest.mark.slow
@pytest.mark.parametrize("bulk", [LIMITED, {"error": "http_429"}])
def test_the_429s_of_a_throttled_tenant_count_only_where_it_is_named(bulk):
    assert verdict("error_rate<1%", bulk, is_throttled=True) == "pass"
    assert verdict("latency.p95<1s", bulk, is_throttled=True) == "pass"
    assert verdict("error_rate[tenant=bulk]<10%", bulk, is_throttled=True) == "fail"
    assert verdict("error_rate[tenant=bulk]<60%", bulk, is_throttled=True) == "pass"


@pytest.mark.slow
def test_being_throttled_excuses_no_other_failure_and_no_other_tenant():
    assert verdict("error_rate<1%", {"error": "http_500"}, is_throttled=True) == "fail"
    assert verdict("error_rate<1%", LIMITED, is_throttled=True, chat=LIMITED) == "fail"
