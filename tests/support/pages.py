"""One results folder of each kind, from stored or simulated trials. Each function takes a folder to make it in."""

import dataclasses

from msgspec.structs import replace

from harness.cli.report import rebuild
from harness.cli.trend import read_history, write_trend
from harness.runner.loop import run_study
from harness.settings import Plan
from harness.store.folder import ResultsFolder
from harness.store.manifest import ProfileInfo, Question
from harness.store.replies import Replies, WrongReply
from harness.studies.study import Observer
from harness.studies.sweep import Sweep
from harness.traffic.timing import Timing
from tests.support.answers import hand_made, written
from tests.support.history import store_plain_night
from tests.support.paths import ROOT
from tests.support.reports import nasty_report, stored
from tests.support.routed import behind_a_router, one_slow
from tests.support.simulated import DECODER, store
from tests.support.simulated_machine import Machine, SimulatedPlayer
from tests.support.tenant_mixes import CHAT_RULE, mixed
from tests.support.trials import evenly, formula, manifest_of, queued, record, soak, trial

BREACHES = {
    "ttft.p90<500ms": (20, 40),
    "tpot.p90<50ms": (60, 80),
    "error_rate<1%": (100, 110),
    "latency.p80[length=short]<2s": (50, 60),
    "throughput>1": None,
}
"""Each clause of the `slo` page, and the seconds between which its requests break it."""
LINK = "<a href='e'>a</a>"
"""A target's label that is short enough to be shown whole."""
WRONG_REPLY = f"{LINK} {'!' * 200} {'delta ember ' * 12}end"
MANY_PROFILES = [f"concurrency {users}, prompt 1024" for users in range(12)]


def slo(folder):
    """In 120 s, requests take 100 ms to their first token and 10 ms for each of 10 more, apart from the `BREACHES`."""
    records = []
    for number in range(1200):
        due_s = number / 10
        length_class = "long" if number % 20 else "short"
        ttft_s = 0.9 if 20 <= due_s < 40 else 0.1
        tpot_s = 0.08 if 60 <= due_s < 80 else 0.01
        if length_class == "short" and 50 <= due_s < 60:
            tpot_s = 0.3
        error = "http_500" if 100 <= due_s < 110 and number % 20 == 1 else None
        stream = {"first_output_s": due_s + ttft_s, "itl_ms": [tpot_s * 1000] * 10, "chunks": 11}
        lengths = {"length_class": length_class, "output_tokens": 11, "requested_output_tokens": 11}
        records.append(record(number, due_s, ttft_s + 10 * tpot_s, phase="measured", error=error, **stream, **lengths))
    made = trial(records, timing=Timing(0, 120, 0), rate_rps=10)
    return stored(folder, [made], command="run", slos=BREACHES, slo_window_s=10).folder


def soaked(folder):
    """From 300 s on, a fifth of the requests fail."""
    made = soak(error=lambda at_s: "http_500" if at_s >= 300 and at_s % 1 < 0.2 else None)
    return stored(folder, [made], command="run", slos=["latency.p99<1s"]).folder


def gate(folder, service_s=0.02, tolerance="latency.p50=5%"):
    sides = {"a": 0.01, "b": service_s}
    trials = [queued(20, sides[label], number, 4, target=label) for label in sides for number in range(1, 6)]
    return stored(folder, trials, command="gate", tolerances=[tolerance], rounds=5).folder


def tenants(folder):
    made = mixed(folder, bulk_rps=0.7, duration_s=60, give_up_after="ttft=3s", retries=1)
    return stored(folder / "out", [made], command="run", slos=[CHAT_RULE]).folder


def sweep(folder):
    """A step takes 4 ms, and 1 ms more for each request in it."""
    plan = Plan.of(slo="tpot.p90<7ms", turns=2, think=0.1, duration=10)
    study = Sweep.prepare([f"a={DECODER}"], dataclasses.replace(plan, axes={"rate": [1, 10]}), Observer())
    study.manifest.command = "sweep"
    digests = run_study(study, SimulatedPlayer(formula("decoder", step=4, sequence=1), machine=Machine()))
    return rebuild([store(folder, study, digests).path]).folder


def trend(folder):
    """Ten like nights, which are slower from the sixth, and four that are like no other."""
    for night in range(1, 11):
        level_s = 0.01 if night < 6 else 0.015
        store_plain_night(folder, night, latency_s=lambda number, level_s=level_s: level_s * (1 + number / 1000))
    for night in range(11, 15):
        store_plain_night(folder, night, rate_rps=night * 10)
    rebuild([folder / "night-6"])
    return write_trend(read_history([folder], judges=True), [folder], True, folder / "out")


def many_profiles(folder):
    manifest = replace(manifest_of("run"), question=Question())
    manifest.profiles = [ProfileInfo(name=name, settings={}) for name in MANY_PROFILES]
    results = ResultsFolder.create(folder, "run")
    results.write_run(manifest, [trial(evenly(0.1, 1), profile=name) for name in MANY_PROFILES])
    return rebuild([results.path]).folder


def busy_host(folder):
    records = evenly(0.01, 200, error=lambda number: None if number % 5 else "http_500")
    trials = [trial(records, target=label, stolen_cpu_fraction=0.2 + n / 100) for n, label in enumerate("abc")]
    return stored(folder, trials, labels="abc", slos=["latency.p99<1s"]).folder


def tuned_for_a_rate(folder):
    """The setting was simulated at 150 a second, where p95 was 777 ms. Live, it held 100 with a p95 of 50 ms."""
    summary, manifest, evidence = hand_made("tune", "pass")
    [setting] = summary.tuning.confirmed
    setting.predicted = {"latency.p95": 777, "max_rps": 150}
    setting.measured = {"latency.p95": 50, "max_rps": 100}
    return written(folder, summary, manifest, evidence).folder


def wrong_replies(folder):
    summary, manifest, evidence = hand_made("run", "fail")
    example = WrongReply(request_id="r-7", reply=WRONG_REPLY, right="amber birch cedar " * 12, owner="r-8")
    summary.results[0].replies = Replies(checked=50, wrong=5, method="copy", in_flight=8, examples=[example])
    return written(folder, summary, manifest, evidence).folder


def copies(folder):
    labels = ["s.toml:extra=0", "s.toml:extra=0-2"]
    return stored(folder, [trial(evenly(0.01, 20), target=label) for label in labels], labels=labels).folder


def slow_from_the_start(folder):
    """Every first token takes 2 s, while the server's memory creeps from 63 to 69 MiB."""
    stream = {"phase": "measured", "itl_ms": [10] * 3, "chunks": 4}
    records = [record(n, n / 2, 2.03, first_output_s=n / 2 + 2, **stream) for n in range(1200)]
    memory = [(at_s, (63 + at_s / 100) * 2**20) for at_s in range(0, 600, 10)]
    made = trial(records, timing=Timing(0, 600, 0), rate_rps=2, server_memory=memory)
    return stored(folder, [made], command="run", slos=["ttft.p90<1s"]).folder


def searched(folder):
    trials = [queued(rate_rps, 0.01, 1, duration_s=5, role="search") for rate_rps in (30, 60, 95)]
    return stored(folder, trials, command="capacity", slos=["latency.p80<25ms", "error_rate<5%"]).folder


def short_of_requests(folder):
    """It takes about 460 requests to show the first clause, and ten times as many for the second."""
    made = trial(evenly(0.01, 200))
    return stored(folder, [made], command="run", slos=["latency.p99<1s", "error_rate<0.1%"]).folder


def released(name):
    return lambda folder: rebuild([ROOT / "tests/released/format-1" / name], folder / name).folder


PAGES = {
    "slo": slo,
    "soak": soaked,
    "slow from the start": slow_from_the_start,
    "short of requests": short_of_requests,
    "search": searched,
    "passed slo": released("slo"),
    "failed gate": gate,
    "passed gate": lambda folder: gate(folder, 0.01, "latency.p50=25%"),
    "open gate": lambda folder: gate(folder, 0.0104),
    "curves": lambda folder: written(folder, *hand_made("gate", "fail in bursts")).folder,
    "comparison": lambda folder: nasty_report(folder, LINK).folder,
    "tie": lambda folder: stored(folder, [queued(60, 0.01, 1, target=label) for label in "ab"]).folder,
    "capacity": released("capacity"),
    "tune": released("tune"),
    "tune for rate": tuned_for_a_rate,
    "sweep": sweep,
    "trend": trend,
    "tenants": tenants,
    "fleet": lambda folder: stored(folder, [behind_a_router(one_slow())], command="run").folder,
    "wrong replies": wrong_replies,
    "copies": copies,
    "estimate": released("estimate"),
    "many profiles": many_profiles,
    "busy host": busy_host,
    "all failed": lambda folder: stored(folder, [trial(evenly(0.1, 50, error="timeout"))], command="run").folder,
    "no requests": lambda folder: stored(folder, [trial([], [], [])], command="run").folder,
    "one request": lambda folder: (
        stored(folder, [trial(evenly(0.1, 1))], command="run", slos=["latency.p99<1s"]).folder
    ),
}
