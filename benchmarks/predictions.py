"""Measure how well a real server's cost curve predicts other loads and lengths.

Usage: predictions.py URL. The server should have four slots, and a small model on a CPU. Probes and holds alternate,
and each hold is predicted from the probes on both sides of it, so that the machine's drift cancels.
"""

import sys
from pathlib import Path

import numpy as np
from verdicts import live

from harness.analysis.digest import Digest
from harness.analysis.metric import Metric
from harness.analysis.queue_model import QueueModel, Traffic
from harness.plan.inputs import Pacing, read_inputs
from harness.plan.shapes import Shapes, Speed
from harness.settings import Plan
from harness.store.folder import ResultsFolder

PROBED = {"prompt_tokens": 64, "output_tokens": 16, "concurrency": 8}
CASES = [((16, 48), (24, 48), 0.4), ((48, 112), (16, 32), 0.65)]
"""The prompt and output lengths, and the load as a share of the predicted peak."""
METRICS = [Metric("tpot", 50), Metric("latency", 95), Metric("ttft", 95)]


def trials_in(folder: Path) -> list[Digest]:
    return list(map(Digest.of, ResultsFolder(folder).read_trials().values()))


def probed(url: str) -> QueueModel:
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in PROBED.items())
    _, folder = live(f"probe {url} {flags} --ignore-eos --budget 20", 0, "probe: ")
    [profile] = read_inputs([url], Plan.of(**PROBED), Pacing(1)).profiles.values()
    bursts = [each for trial in trials_in(folder) for each in trial.bursts if each.whole_ms > 0]
    model = Speed(Shapes.of(profile.for_bursts()), bursts).model
    assert model
    return model


def traffic_of(due_s: np.ndarray, prompt_tokens: np.ndarray, output_tokens: np.ndarray) -> Traffic:
    return Traffic(due_s, np.full(len(due_s), np.nan), prompt_tokens, output_tokens, np.arange(len(due_s)))


def errors(hold: Digest, models: list[QueueModel]) -> str:
    """The models get the hold's own arrivals, so that the luck of those is no part of the error."""
    requests = hold.requests
    columns = (requests.due_s, requests.requested_prompt_tokens, requests.requested_output_tokens)
    played = [each.play(traffic_of(*(column.to_numpy(float) for column in columns))) for each in models]
    is_measured = (requests.phase == "measured").to_numpy()
    cells = []
    for metric in METRICS:
        predicted_ms = np.mean([metric.of(each[metric.name][is_measured]) for each in played])
        measured_ms = metric.of(metric.sample(hold))
        cells.append(f"{metric} {predicted_ms:.0f} for {measured_ms:.0f} ms ({predicted_ms / measured_ms - 1:+.0%})")
    return "; ".join(cells)


def main(url: str) -> None:
    before = probed(url)
    for prompts, outputs, load in CASES:
        rate_rps = load * before.peak_rps(traffic_of(np.zeros(1), np.mean([prompts], 1), np.mean([outputs], 1)))
        lengths = "--prompt-tokens {}-{} --output-tokens {}-{} --ignore-eos".format(*prompts, *outputs)
        _, folder = live(f"run {url} {lengths} --rate {rate_rps:.3g} --warmup 8 --duration 60", 1, "hold: ")
        after = probed(url)
        [hold] = trials_in(folder)
        print(f"    {lengths}, {len(hold.measured)} requests at {rate_rps:.3g}/s: {errors(hold, [before, after])}")
        print(f"    the model fits the hold itself: {bool(hold.queue_fit)}", flush=True)
        before = after
    limit_s = 1.6 * hold.succeeded.latency_ms.median() / 1000
    summary, _ = live(f"capacity {url} {lengths} --slo 'latency.p75<{limit_s:.2f}s' --budget 6m", 1, "capacity: ")
    [found] = summary["capacity"]
    print("   ", *(f"{key} {found[key]}" for key in ("predicted_rps", "max_rps", "estimated_rps", "upper_rps")))


if __name__ == "__main__":
    main(sys.argv[1])
