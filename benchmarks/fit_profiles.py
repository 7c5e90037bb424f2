"""Fit the profiles of production size to public traces, and write them to profiles/.

    python benchmarks/fit_profiles.py AZURE_PUBLIC_DATASET MOONCAKE SERVEGEN

Each argument is a clone of that repository. The profiles name the commits that they were fitted to.
"""

import ast
import json
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import least_squares

from harness.traffic.arrivals import BURSTINESS
from harness.traffic.catalog import BUILT_IN_FOLDER
from harness.traffic.schedule import tokens_at
from harness.traffic.spread import Spread

Sample = NDArray[np.float64]
SPAN_S = 120
"""Counts are compared only within spans of this length, which leaves out the slow swing of the rate."""
HALF_TICK_S = 1.5
"""Mooncake's clock ticks every 3 s. Bins start between its ticks, so that each holds equally many."""
LEVELS = (np.arange(4000) + 0.5) / 4000
SERVEGEN_WINDOW_S = 600


def azure(path: Path) -> pd.DataFrame:
    rows = pd.read_csv(path)
    times = pd.to_datetime(rows.TIMESTAMP)
    time_s = (times - times[0]).dt.total_seconds()
    return pd.DataFrame({"time_s": time_s, "prompt": rows.ContextTokens, "output": rows.GeneratedTokens})


def mooncake(path: Path) -> pd.DataFrame:
    rows = pd.DataFrame(map(json.loads, path.read_text().splitlines()))
    return pd.DataFrame({"time_s": rows.timestamp / 1000, "prompt": rows.input_length, "output": rows.output_length})


def servegen(folder: Path) -> pd.DataFrame:
    """ServeGen gives each client's rate, gap CV and histograms of lengths, so a day of requests is drawn from those."""
    rng, parts = np.random.default_rng(0), []
    for path in sorted(folder.glob("*-trace.csv")):
        periods = json.loads(path.with_name(path.name.replace("trace.csv", "dataset.json")).read_text())
        histograms = {
            int(start_s): [ast.literal_eval(each[key]) for key in ("input_tokens", "output_tokens")]
            for start_s, each in periods.items()
        }
        for start_s, rate_rps, cv in pd.read_csv(path, header=None, usecols=[0, 1, 2]).itertuples(index=False):
            lengths = histograms[max(each for each in histograms if each <= start_s)]
            count = round(rate_rps * SERVEGEN_WINDOW_S)
            if count and cv and all(lengths):
                ends = rng.gamma(1 / cv**2, size=count).cumsum()
                time_s = start_s + (ends / ends[-1] + rng.random()) % 1 * SERVEGEN_WINDOW_S
                prompt, output = (rng.choice(list(each), count, p=list(each.values())) for each in lengths)
                parts.append(pd.DataFrame({"time_s": time_s, "prompt": prompt, "output": output}))
    return pd.concat(parts).sort_values("time_s")


def dispersion(time_s: Sample, bin_s: int) -> float:
    """The variance of the bins' counts within a span, over their mean. It is 1 for Poisson arrivals."""
    counts = np.bincount(((time_s - time_s[0] + HALF_TICK_S) // bin_s).astype(int))[1:-1]
    per_span = SPAN_S // bin_s
    spans = counts[: len(counts) // per_span * per_span].reshape(-1, per_span)
    return float(spans.var(axis=1, ddof=1).sum() / spans.mean(axis=1).sum())


def burstiness(time_s: Sample, bin_s: int) -> float:
    """The shape of the gamma gaps that have the trace's dispersion at the trace's rate."""
    wanted, mean_gap_s = dispersion(time_s, bin_s), np.diff(time_s).mean()
    low, high = BURSTINESS
    for _ in range(14):
        shape = (low * high) ** 0.5
        drawn_s = np.random.default_rng(0).gamma(shape, mean_gap_s / shape, 1_000_000).cumsum()
        low, high = (shape, high) if dispersion(drawn_s, bin_s) > wanted else (low, shape)
    return float(f"{shape:.2g}")


def log_normal(tokens: Sample) -> str:
    """The log-normal within the sample's range that has its mean, and comes nearest to its quantiles."""
    low, high, quantiles = int(tokens.min()), int(tokens.max()), np.quantile(tokens, LEVELS)

    def errors(point: Sample) -> Sample:
        drawn = tokens_at(LEVELS, Spread(low, high, point[0], point[1]))
        return np.r_[(drawn - quantiles) / len(LEVELS) ** 0.5, 10 * (drawn.mean() - tokens.mean())]

    start = [np.clip(np.median(tokens), low + 1, high - 1), np.log(tokens).std()]
    median, sigma = least_squares(errors, start, bounds=([low, 0.01], [high, 5]), diff_step=0.02, x_scale=start).x
    return f"{{ median = {round(median)}, sigma = {sigma:.2f}, min = {low}, max = {high} }}"


def halves(rows: pd.DataFrame, side: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """Cut at the mean, so that the few long requests, which are much of the work, get a fit of their own."""
    is_long = rows[side] > rows[side].mean()
    yield "short", rows[~is_long]
    yield "long", rows[is_long]


def write(name: str, what: str, source: str, rows: pd.DataFrame, bin_s: int, max_prompt: int, max_output: int) -> None:
    """`bin_s` is about as long as a request takes, since those that come within that time meet in the server."""
    kept = rows[rows.prompt.between(1, max_prompt) & rows.output.between(1, max_output)]
    note = (
        f"Written by benchmarks/fit_profiles.py. {source} The lengths fit the {len(kept) / len(rows):.1%} of its "
        f"{len(rows):,} requests that have 1 to {max_prompt:,} prompt tokens and 1 to {max_output:,} output tokens. "
        f"The burstiness fits how the count of arrivals in {bin_s} s varies within {SPAN_S} s."
    )
    means = f"{round(kept.prompt.mean(), -1):,.0f} prompt and {kept.output.mean():,.0f} output tokens on average"
    lines = textwrap.wrap(note, 120, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False)
    lines += [f'description = "{what}: {means}"', f"burstiness = {burstiness(rows.time_s.to_numpy(), bin_s)}"]
    for prompts, half in halves(kept, "prompt"):
        for outputs, own in halves(half, "output"):
            lines += ["", "[[lengths]]", f'name = "{prompts}-in-{outputs}-out"']
            lines.append(f"weight = {100 * len(own) / len(kept):.1f}")
            lines += [f"{side}_tokens = {log_normal(own[side].to_numpy())}" for side in ("prompt", "output")]
    (BUILT_IN_FOLDER / f"{name}.toml").write_text("\n".join([*lines, ""]))


def main(azure_clone: Path, mooncake_clone: Path, servegen_clone: Path) -> None:
    credit = 'of Azure/AzurePublicDataset at b469a11 (CC-BY-4.0; Patel et al., "Splitwise", ISCA 2024).'
    path = "data/AzureLLMInferenceTrace_conv.csv"
    what = "Assistant chat, fitted to Azure's 2023 conversation trace"
    write("assistant", what, f"The trace is {path} {credit}", azure(azure_clone / path), 15, 7000, 1000)

    path = "data/AzureLLMInferenceTrace_code.csv"
    what = "Code completion in sharp bursts, fitted to Azure's 2023 code trace"
    write("code", what, f"The trace is {path} {credit}", azure(azure_clone / path), 1, 7500, 600)

    path = "FAST25-release/traces/conversation_trace.jsonl"
    source = (
        f"The trace is {path} of kvcache-ai/Mooncake at 3b5a594 (Apache-2.0). It is chat with long contexts, and "
        "stands in for retrieval. Its shared prefixes are left out."
    )
    what = "Retrieval with long prompts, fitted to Mooncake's long-context conversation trace"
    write("retrieval", what, source, mooncake(mooncake_clone / path), 15, 30_000, 2000)

    path = "data/reason/deepseek-r1"
    source = (
        f"The source is {path} of alibaba/ServeGen at f891d11 (Apache-2.0; Xiang et al., arXiv:2505.09999). It has no "
        "single requests, so a day's trace was drawn from each client's rates, gap CVs and histograms of lengths."
    )
    what = "Long reasoning, fitted to ServeGen's statistics of DeepSeek-R1 traffic"
    write("reasoning", what, source, servegen(servegen_clone / path), 15, 16_000, 16_000)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
