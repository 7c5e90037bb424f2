"""Tuning from a cost curve. The truth is the real scheduler, which the queue model shares no code with."""

from itertools import groupby
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from pytest import approx

from harness import InputError
from harness.analysis.metric import Metric
from harness.endpoints.batching_flags import continuous
from harness.endpoints.metrics import Metrics
from harness.endpoints.parse import parse_targets
from harness.endpoints.target import Target
from harness.report import tuning
from harness.servers.catalog import built_in_tables
from harness.settings import Plan
from harness.simulator.streams import Modelled, modelled_peak
from harness.simulator.trial import Simulated
from harness.studies.compare import Measure
from harness.studies.tune import Tune
from tests.support.paths import ROOT
from tests.support.simulated import DECODER, simulate, summary
from tests.support.traffic import workload
from tests.support.trials import formula

VLLM, LLAMA, SGLANG = (f"{ROOT}/examples/targets/{name}.toml" for name in ("vllm", "llama", "sglang"))
URL = "http://127.0.0.1:1"
COST = formula("decoder", step=60, sequence=2, prompt_token=0.2)
LONG = {"model": None, "stream": None, "prompt_tokens": "200-400", "output_tokens": "15-25", "cost": COST}
SLO = "ttft.p90<600ms"


@pytest.fixture(autouse=True)
def shorter_simulations(monkeypatch):
    monkeypatch.setattr("harness.simulator.search.SCREENING_REQUESTS", 200)
    monkeypatch.setattr("harness.simulator.search.LEADER_REQUESTS", 600)
    monkeypatch.setattr("harness.analysis.queue_model.LONG_RUN_REQUESTS", 2000)
    monkeypatch.setattr("harness.studies.search_space.TOKEN_BUDGETS", (64, 2048))


def serve_url_with(monkeypatch, slots):
    monkeypatch.setattr(Target, "deployment", continuous(slots, 2048))


@pytest.mark.parametrize(("slots", "budget"), [(4, 2048), (16, 32), (64, 128)])
def test_the_queue_model_agrees_with_the_scheduler_under_a_token_budget(slots, budget):
    made, cost = workload("mixed-length", rate_rps=1.2, duration_s=100), replace(COST, overhead_ms=[0])
    arguments = continuous(slots, budget), cost, made, made.schedule(0, 1)
    ours, truth = Modelled(*arguments).trial(), Simulated(*arguments, 0).trial()
    for name in ("ttft_ms", "latency_ms"):
        assert ours.succeeded[name].to_numpy() == approx(truth.succeeded[name].to_numpy())
    gaps = Metric("itl", 99)
    assert gaps.of(gaps.sample(ours)) == approx(gaps.of(gaps.sample(truth)))


def test_a_small_kv_cache_lowers_the_peak_as_it_does_in_the_scheduler():
    made = workload("steady", concurrency=64)
    schedule = made.schedule(0, 1)[:300]
    schedule["prompt_tokens"], schedule["output_tokens"] = 300, 20
    arguments = continuous(32, 2048), replace(COST, kv_tokens=2000)
    truth_rps = Simulated(*arguments, made, schedule, 0).trial().peak_rps
    assert modelled_peak(*arguments, schedule)[0] == approx(truth_rps, rel=0.1)
    assert modelled_peak(arguments[0], COST, schedule)[0] > 1.5 * truth_rps


@pytest.mark.parametrize(
    ("server", "text", "tokens"),
    [
        ("vllm", 'vllm:cache_config_info{block_size="128",num_gpu_blocks="182"} 1.0', 23_296),
        ("vllm", 'vllm:cache_config_info{block_size="16",num_gpu_blocks="None"} 1.0', None),
        ("sglang", 'sglang:max_total_num_tokens{tp_rank="0"} 5000.0', 5000),
        ("sglang", "", None),
    ],
)
def test_the_size_of_the_kv_cache_is_read_from_the_metrics(server, text, tokens):
    client = SimpleNamespace(request=lambda *_, **__: (200, text.encode()))
    assert Metrics(built_in_tables()[server], ["/metrics"], []).kv_tokens(client) == tokens


@pytest.mark.parametrize(
    ("target", "limit", "budget"),
    [(VLLM, 256, 2048), (f"{LLAMA}:parallel=3", 3, 2048), (f"{SGLANG}:chunked_prefill_size=512", 256, 512)],
)
def test_the_batching_settings_are_recognised_in_the_start_command(target, limit, budget):
    policy = parse_targets([target], Plan())[0].deployment.new_policy()
    assert (policy.max_batch_size, policy.max_num_batched_tokens) == (limit, budget)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "settings"),
    [
        (f"{VLLM}:max_num_seqs=2", {"rate": 2, "vary": ["max_num_seqs=4,16", "max_num_batched_tokens=8,64,512"]}),
        (f"{LLAMA}:parallel=2,context=4000", {"rate": 2}),
        (f"{LLAMA}:parallel=4,context=4000", {"vary": "parallel=8,12"}),
    ],
)
def test_a_poor_setting_is_beaten_in_four_starts(start, settings):
    study, digests = simulate(Tune, start, slo=SLO, **LONG | settings)
    found = study.judge(digests).summary.tuning
    assert found.best not in (None, start)
    assert len(list(groupby(each.info.target for each in digests))) <= 4
    assert start in [each.target for each in found.confirmed]
    # Bursts cannot tell the network's time from the fixed cost of a prefill.
    assert found.cost.cost_ms == approx(COST.cost_ms | {"prefill": COST.overhead_ms[0]}, rel=0.05)
    assert found.confirmed[0].predicted["latency.p50"] == approx(found.confirmed[0].measured["latency.p50"], rel=0.2)
    if start.startswith(LLAMA):  # Twelve slots would have 333 tokens each.
        assert found.cost.fitted_up_to["sequences"] == 8


def test_a_slot_that_cannot_hold_the_longest_request_is_refused_before_any_start():
    with pytest.raises(InputError, match="divides 1,000 tokens of context among 4 slots"):
        simulate(Tune, f"{LLAMA}:context=1000", slo=SLO, rate=2, **LONG)


@pytest.mark.slow
def test_the_built_in_mode_is_decided_by_one_long_hold_of_each_setting():
    study, digests = simulate(Tune, f"{DECODER},max_num_seqs=2", slo=SLO, rate=2, vary="max_num_seqs=16", **LONG)
    assert study.judge(digests).summary.tuning.best == f"{DECODER},max_num_seqs=16"
    assert [each.info.role for each in digests if each.info.role != "bursts"] == ["measured"] * 2


@pytest.mark.slow
def test_a_url_fails_as_it_is_whatever_is_predicted_for_other_settings(monkeypatch):
    serve_url_with(monkeypatch, slots=3)
    found = summary(Tune, URL, slo=SLO, rate=2, **LONG)
    assert found.verdict == "fail"
    assert [each.target for each in found.tuning.confirmed] == [URL]
    best = found.tuning.unconfirmed[0]
    assert best.extrapolated
    assert "Unconfirmed" in tuning.answers(found)[1]
    assert tuning.exhibits(found)[1].title == "Other settings, predicted and unconfirmed"
    serve_url_with(monkeypatch, slots=32)
    truth = summary(Measure, URL, rate=2, duration=200, rounds=1, **LONG).results[0]
    assert best.figures["latency.p50"] == approx(truth.latency_ms.p50, rel=0.1)


@pytest.mark.slow
def test_the_advice_to_raise_a_servers_limit_gives_its_effect(monkeypatch):
    settings = {"rate": 1.5, "duration": 200, "rounds": 1, **LONG}
    serve_url_with(monkeypatch, slots=4)
    [effect] = [each.prediction for each in summary(Measure, URL, **settings).findings if each.prediction]
    assert list(effect.settings.values()) == [8]
    serve_url_with(monkeypatch, slots=8)
    assert effect.predicted_ms == approx(summary(Measure, URL, **settings).results[0].latency_ms.p95, rel=0.1)


def two_tenants(folder, bulk_keys="extra_body = {priority = 1}"):
    (folder / "chat.toml").write_text("[[lengths]]\nprompt_tokens = 100\noutput_tokens = 20")
    (folder / "bulk.toml").write_text("[[lengths]]\nprompt_tokens = 4000\noutput_tokens = 20")
    chat, bulk = (f'[[tenants]]\nname = "{name}"\nprofile = "{name}.toml"\n' for name in ("chat", "bulk"))
    (folder / "mix.toml").write_text(f"{chat}rate = 2\n{bulk}rate = 0.3\n{bulk_keys}")
    return {"profile": str(folder / "mix.toml"), "model": None, "stream": None, "cost": COST}


@pytest.mark.slow
def test_tuning_finds_that_priorities_protect_a_tenant(tmp_path):
    start = f"{DECODER},max_num_batched_tokens=512,scheduling_policy="
    settings = {"slo": "ttft.p90[tenant=chat]<1s", "vary": "scheduling_policy=priority", **two_tenants(tmp_path)}
    found = summary(Tune, f"{start}fcfs", **settings).tuning
    assert found.best == f"{start}priority"
    with_priorities_ms, without_ms = (each.predicted["ttft.p90[tenant=chat]"] for each in found.confirmed)
    assert with_priorities_ms < 1000 < without_ms


def test_a_throttled_tenant_is_refused(tmp_path):
    with pytest.raises(InputError, match="how much of the throttled tenant bulk"):
        simulate(Tune, DECODER, slo=SLO, **two_tenants(tmp_path, "throttled = true"))


@pytest.mark.slow
def test_conversations_on_a_known_server_are_simulated_with_its_prefix_cache_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr("harness.studies.tune._confirm", lambda *_: iter(()))
    settings = LONG | {"slo": SLO, "rate": 0.2, "turns": 4, "vary": "max_num_seqs=16"}
    study, _ = simulate(Tune, VLLM, **settings)
    assert "The simulated figures assume that the server caches prefixes." in study.manifest.remarks
    # A step and a new question take up to 142 ms, and the whole history of a fourth turn about 300 ms.
    assert study.manifest.simulation.predictions[0].figures["ttft.p90"] < 240


@pytest.mark.slow
def test_users_who_give_up_are_simulated(monkeypatch):
    monkeypatch.setattr("harness.studies.tune._confirm", lambda *_: iter(()))
    settings = LONG | {"slo": "latency.p50<60s", "rate": 2, "vary": "max_num_seqs=16"}
    margins = {}
    for limit in ("30s", "500ms"):
        study, _ = simulate(Tune, DECODER, give_up_after=limit, **settings)
        margins[limit] = study.manifest.simulation.predictions[0].margin
    assert margins["30s"] > 0.9
    assert margins["500ms"] is None


@pytest.mark.slow
def test_no_effect_is_predicted_for_users_who_give_up(monkeypatch):
    serve_url_with(monkeypatch, slots=4)
    findings = summary(Measure, URL, rate=1.5, duration=200, rounds=1, give_up_after="5s", **LONG).findings
    assert not any(each.prediction for each in findings)
