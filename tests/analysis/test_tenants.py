"""Who slowed whom, against steps worked out by hand and against the same schedule without the other tenant."""

from dataclasses import replace

import pytest
from pytest import approx

from harness.analysis.delays import delays_by_tenant
from harness.analysis.evidence import Evidence
from harness.analysis.findings import findings
from harness.analysis.result import merge
from harness.analysis.tenants import add_tenant_figures
from harness.analysis.verdicts.rules import parse_clause
from harness.store.manifest import TargetInfo
from harness.store.records import TenantInfo
from targets.batch_log import Batch, Visit
from tests.support.tenant_mixes import CHAT_RULE, LONG_OUTPUTS, mixed, two_tenants, without_log
from tests.support.trials import record, summary_of, trial

TENANTS = [TenantInfo(name=name, rate_rps=1) for name in ("chat", "bulk")]


def charged(made, victim="chat", tenant="bulk"):
    return {each.metric: each for each in delays_by_tenant(Evidence([made]))[victim] if each.tenant == tenant}


def by_hand(steps, requests, is_streamed=True, max_size=8):
    """The same scene every half second. A step is its start and end in ms, its members, and its prompt tokens.

    A request is its tenant, its prompt and output tokens, and its arrival, first output and last output in ms.
    """
    records, batches, visits = [], [], []
    for scene in range(20):
        for start_ms, end_ms, members, tokens in steps:
            start_s, end_s = (100 + scene / 2 + each / 1000 for each in (start_ms, end_ms))
            ids = [f"{each}{scene}" for each in members]
            batches.append(Batch(start_s=start_s, end_s=end_s, requests=ids, prompt_tokens=tokens, max_size=max_size))
        for name, (tenant, prompt, output, *times_ms) in requests.items():
            due_s, first_s, last_s = (scene / 2 + each / 1000 for each in times_ms)
            stream = {"first_output_s": first_s, "chunks": output} if is_streamed else {}
            lengths = {"prompt_tokens": prompt, "output_tokens": output}
            records.append(record(f"{name}{scene}", due_s, last_s - due_s, tenant=tenant, **lengths, **stream))
            visits.append(Visit(id=f"{name}{scene}", arrived_s=100 + due_s, last_output_s=100 + last_s))
    return trial(records, batches, visits, tenants=TENANTS)


@pytest.mark.parametrize("is_streamed", [True, False])
def test_a_wait_behind_the_chunks_of_a_prompt_is_charged_to_its_tenant(is_streamed):
    steps = [(0, 110, "b", 1000), (110, 220, "b", 1000), (220, 250, "c", 200), (250, 260, "c", 0)]
    requests = {"b": ("bulk", 2000, 1, 0, 220, 220), "c": ("chat", 200, 2, 60, 250, 260)}
    made = by_hand(steps, requests, is_streamed)
    delay = charged(made)["latency"]
    assert (delay.slowest_ms, delay.prefill_fraction, delay.decode_fraction) == approx((200, 160 / 200, 0))
    assert delay.queued_fraction == approx(110 / 200)
    assert charged(made, tenant="chat")["latency"].fraction == approx(40 / 200)
    assert charged(made, "bulk", "chat")["latency"].fraction == 0


def test_a_neighbour_in_a_step_pays_only_for_what_it_adds():
    """A step takes 10 ms alone and 12 ms with two, and bulk's prompt adds 100 ms."""
    steps = [(0, 20, "c", 100), (20, 30, "c", 0), (30, 142, "cb", 1000), (142, 154, "cb", 0), (154, 164, "c", 0)]
    delay = charged(by_hand(steps, {"c": ("chat", 100, 5, 0, 20, 164), "b": ("bulk", 1000, 2, 30, 142, 154)}))["tpot"]
    assert (delay.slowest_ms, delay.prefill_fraction, delay.decode_fraction) == approx(
        (36, 102 / 144, 2 / 144), abs=1e-3
    )


def test_a_wait_for_a_slot_is_charged_to_those_who_hold_the_slots():
    steps = [(0, 10, "b", 10), (10, 20, "b", 0), (20, 30, "b", 0), (30, 40, "b", 0), (40, 50, "c", 10)]
    made = by_hand(steps, {"b": ("bulk", 10, 4, 0, 10, 40), "c": ("chat", 10, 1, 10, 50, 50)}, max_size=1)
    assert charged(made)["ttft"].decode_fraction == approx(30 / 40)


def saved_by_playing_alone(made, alone, metric):
    """The share of the time of chat's slowest 5% that the same requests do not take without bulk."""
    together_ms, alone_ms = (
        each.succeeded[each.succeeded.tenant == "chat"].set_index("due_s")[f"{metric}_ms"] for each in (made, alone)
    )
    slowest_ms = together_ms[together_ms > together_ms.quantile(0.95)]
    return 1 - alone_ms[slowest_ms.index].mean() / slowest_ms.mean()


@pytest.mark.parametrize(
    ("mix", "metric", "kind"),
    [({}, "ttft", "prefill"), ({"bulk": LONG_OUTPUTS, "bulk_rps": 1, "chat_rps": 0.5}, "tpot", "decode")],
)
def test_the_share_is_nearly_what_playing_alone_saves(tmp_path, mix, metric, kind):
    saved = saved_by_playing_alone(made := mixed(tmp_path, **mix), mixed(tmp_path, alone=True, **mix), metric)
    assert saved - 0.15 < getattr(charged(made)[metric], f"{kind}_fraction") <= saved


@pytest.mark.parametrize(
    "mix", [{}, {"bulk_rps": 1}, {"keys": "scheduling_policy=priority"}, {"bulk_rps": 0.7, "give_up_after": "ttft=3s"}]
)
def test_timing_alone_gives_the_shares_of_the_log(tmp_path, mix):
    made = mixed(tmp_path, **mix)
    exact, estimated = charged(made), charged(without_log(made))
    assert {each.source for each in estimated.values()} == {"timing"}
    for metric in ("ttft", "tpot", "latency"):
        assert estimated[metric].prefill_fraction == approx(exact[metric].prefill_fraction, abs=0.08)


def finding_of(made, *rules):
    evidence = Evidence([made])
    result = merge(evidence, [])
    add_tenant_figures(result, evidence, list(map(parse_clause, rules)))
    first = next(findings(result, evidence.with_log, TargetInfo(label="a", settings={"mode": "continuous"})))
    return first if first.code == "noisy_tenant" else None


@pytest.mark.slow
def test_the_finding_follows_the_rule_that_was_missed(tmp_path):
    made = mixed(tmp_path)
    for rules in (["ttft.p95<1s"], []):
        found = finding_of(made, *rules)
        assert found.message.startswith(f"bulk's prefills cause {found.evidence['prefill_fraction']:.0%} of chat's")
        assert ("slowest TTFTs" in found.message, "as the priority" in found.advice) == (True, True)
    found = finding_of(made, "tpot.p95[tenant=chat]<30ms")
    assert ("slowest TPOTs" in found.message, "smaller chunks" in found.advice) == (True, True)
    assert "(estimated from timing)" in finding_of(without_log(made), CHAT_RULE).message
    assert finding_of(made, "ttft.p95[tenant=bulk]<1s") is None


def test_no_tenant_is_named_when_priorities_protect_the_other(tmp_path):
    made = mixed(tmp_path, "scheduling_policy=priority")
    assert (finding_of(made, CHAT_RULE), finding_of(made)) == (None, None)


def test_each_tenant_has_its_own_figures():
    [result] = summary_of(two_tenants(False), command="run", slos=["latency.p50[tenant=bulk]<200ms"]).results
    bulk, chat = result.tenants
    assert (chat.offered_rps, chat.throughput_rps, chat.latency_ms.p50) == approx((10, 10, 100), rel=0.011)
    assert (bulk.offered_rps, bulk.throughput_rps, bulk.output_tokens_per_s) == approx((20, 10, 40))
    assert (bulk.goodput_rps, bulk.errors, len(bulk.missed)) == (0, {"http_429": 100}, 1)
    assert (chat.goodput_rps, chat.errors, chat.missed, chat.slowed_by) == (None, {}, None, None)


def test_refusals_that_are_meant_are_counted_apart():
    [result] = summary_of(two_tenants(True), command="run").results
    assert (result.requests.failed, result.requests.throttled, result.error_rate) == (100, 100, 0)
    assert (result.throttled, result.overloaded) == ({"http_429": 100}, False)


def test_a_log_with_no_batch_charges_no_one():
    made = by_hand([(0, 10, "c", 1)], {"c": ("chat", 1, 1, 0, 10, 10)})
    assert delays_by_tenant(Evidence([replace(made, batches=made.batches.iloc[:0])])) == {}
