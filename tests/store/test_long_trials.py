"""A long trial's per-token columns stay on disk, and give the same figures as when they are in memory."""

import gc
import subprocess
import sys
import tracemalloc

import msgspec
import numpy as np
import pandas as pd
import pytest
from pytest import approx

from harness.analysis import metric
from harness.analysis.metric import Metric
from harness.cli.report import rebuild
from harness.store import tables
from harness.store.folder import ResultsFolder
from harness.store.histogram import interval_log
from tests.support.trials import evenly, manifest_of, trial
from tests.support.virtual_clock import simulated


def stored(path, made, **asked):
    (folder := ResultsFolder.create(path, "run")).write_run(manifest_of("run", **asked), [made])
    return folder


def streams(count, tokens):
    gaps_ms = np.random.default_rng(0).lognormal(0, 0.5, (count, tokens - 1)).round(3)
    fields = {"chunks": tokens, "output_tokens": tokens, "requested_output_tokens": tokens}
    fields |= {"first_output_s": lambda n: n * 10 / count + 0.01, "itl_ms": lambda n: gaps_ms[n].tolist()}
    return trial(evenly(lambda n: 0.01 + gaps_ms[n].sum() / 1000, count, **fields)), gaps_ms


@pytest.mark.slow
@pytest.mark.parametrize("has_log", [True, False])
def test_a_folder_and_its_copy_give_the_same_summary_from_disk_as_from_memory(tmp_path, monkeypatch, has_log):
    made = simulated("continuous:model=synthetic-decoder,fixed_ms=1,per_item_ms=0.05", "mixed-length", 60)
    made = made if has_log else type(made)(made.info, made.records)
    folder = stored(tmp_path / "a", made, slos=["itl.p99<20ms", "goodput>1"])
    in_memory = rebuild([folder.path]).summary
    monkeypatch.setattr(tables, "VALUES_AT_ONCE", 500)
    [on_disk] = folder.read_trials().values()
    assert on_disk.stored_gaps and bool(on_disk.stored_members) == has_log

    def rounded(summary):
        return msgspec.json.Decoder(float_hook=lambda text: f"{float(text):.7g}").decode(msgspec.json.encode(summary))

    assert rounded(rebuild([folder.path], tmp_path / "b").summary) == rounded(in_memory)


def test_a_thinned_sample_of_gaps_keeps_its_percentiles(monkeypatch):
    made, gaps_ms = streams(1000, 200)
    monkeypatch.setattr(metric, "MAX_GAPS", 20_000)
    for percent in (50, 99, 99.9):
        sample = (figure := Metric("itl", percent)).sample(made)
        assert (len(sample), figure.of(sample)) == (
            approx(20_000, rel=0.01),
            approx(np.percentile(gaps_ms, percent), rel=0.01),
        )


@pytest.mark.load
def test_ten_times_the_tokens_take_no_more_memory_to_report(tmp_path):
    script = "from harness.cli.main import main; main(); print(open('/proc/self/status').read())"
    peaks_kib = []
    for tokens in (200, 2000):
        folder = stored(tmp_path / str(tokens), streams(2000, tokens)[0], slos=["itl.p99<20ms"])
        output = subprocess.check_output([sys.executable, "-c", script, "report", folder.path], text=True)
        peaks_kib.append(int(output.split("VmHWM:")[1].split()[0]))
    assert peaks_kib[1] - peaks_kib[0] < 30 * 1024


def test_an_interval_log_leaves_nothing_for_the_garbage_collector():
    succeeded = pd.DataFrame({"due_s": np.arange(200.0), "latency_ms": 5.0})
    gc.disable()
    tracemalloc.start()
    try:
        assert interval_log(succeeded, 0).count("1.000,5.000") == 200
        assert tracemalloc.get_traced_memory()[1] < 10 * 2**20  # Each second's histogram takes 256 KiB.
    finally:
        tracemalloc.stop()
        gc.enable()
