"""Stored runs with their reports, one of which is full of text that looks like markup."""

from msgspec.structs import replace

from harness.cli.report import rebuild
from harness.store.folder import ResultsFolder
from tests.support.trials import manifest_of
from tests.support.virtual_clock import simulated

NASTY = "=1+1;@x </script><img src=x onerror=alert(1)><a href='//e'>a</a>"
NASTY += " [b]c[/b] *d*|[e](f) $g$ &amp; ../../h\x1b[2J\ufffe"
DECODER = "model=synthetic-decoder,fixed_ms=1,per_item_ms=0.05"


def stored(path, trials, **asked):
    results = ResultsFolder.create(path, "")
    results.write_run(replace(manifest_of(**asked), arguments=["compare", NASTY]), trials)
    return rebuild([results.path])


def nasty_report(folder, label=NASTY):
    trials = [
        simulated(f"{mode}:{DECODER},queue_timeout_ms=150", "mixed-length", 40, 5, number, target=target, model=NASTY)
        for mode, target in (("none", label), ("continuous", "b"))
        for number in (1, 2)
    ]
    for each in trials:
        each.records["length_class"] = each.records.length_class.replace("long", NASTY)
        each.records["error_message"] = each.records.error_message.replace("http_503", NASTY)
        each.batches["trigger"] = each.batches.trigger.replace("full", NASTY)
    return stored(
        folder / "out",
        trials,
        labels=[label, "b"],
        slos=["latency.p90<200ms"],
        rounds=2,
    )
