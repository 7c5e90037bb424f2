"""The sentences beside the tables: problems, failures, what a server says, and the top findings."""

from collections.abc import Hashable, Iterable, Iterator, Mapping

from harness.analysis.findings.relevance import helpful
from harness.analysis.overload import SHED_FRACTION
from harness.report.causes import PHASES
from harness.report.text import MISSING, money, number, percent
from harness.store.manifest import Manifest
from harness.store.records import GAVE_UP
from harness.store.result import Problem, Recovery, Result, Retries
from harness.store.summary import Finding, Summary, in_words
from harness.values import span

TOP_FINDINGS = 3
MINOR_PROBLEMS = (
    *("partial_join", "telemetry_gap", "timing_disagrees", "clock_uncertain", "replica_header_unused"),
    *("metrics_gap", "metrics_other_model", "metrics_reset", "metrics_unstable", "abandoned_unknown"),
)
"""These limit only how far a result can be explained, and leave its figures and its verdict as they are."""


def helpful_findings(summary: Summary) -> list[Finding]:
    """Every point of a sweep has a largest part, and they would only repeat one another."""
    return [each for each in helpful(summary) if not (summary.sweep and each.code == "largest_part")]


def top_findings(summary: Summary) -> list[Finding]:
    """The most important of the helpful findings. No code and no target appears twice before the others have once."""
    left = helpful_findings(summary)
    top: list[Finding] = []
    while left and len(top) < TOP_FINDINGS:
        repeats = [sum((each.code == other.code) + (each.target == other.target) for other in top) for each in left]
        top.append(left.pop(repeats.index(min(repeats))))
    return top


def observation(finding: Finding) -> str:
    return finding.message.removesuffix(finding.advice).rstrip()


def full_name(name: str, label: str) -> str:
    return f"{name} is {label}"


def full_names(labels_by_name: Mapping[str, str]) -> list[str]:
    return [full_name(name, label) for name, label in labels_by_name.items()]


def subject_of(target: str, profile: str, summary: Summary) -> str:
    """As much of the target and the profile as it takes to tell a result from the others. It may be nothing."""
    parts = []
    if len({each.target for each in summary.results}) > 1:
        parts.append(target)
    if len({each.profile for each in summary.results}) > 1:
        parts.append(profile)
    return " on ".join(parts)


def caveats(summary: Summary, manifest: Manifest, said: str) -> list[str]:
    """All that limits what the verdict or the figures mean, the gravest first, unless it is in the text `said`."""
    subjects: dict[Hashable, list[str]] = {}
    texts: dict[Hashable, str] = {}
    for subject, key, text in _caveats(summary, manifest):
        subjects.setdefault(key, []).append(subject)
        texts.setdefault(key, text)
    found = []
    for key, text in texts.items():
        first, *others = subjects[key]
        if text in said:
            continue
        if others:
            first += f" (likewise {others[0]})" if len(others) == 1 else f" (likewise {len(others)} more)"
        found.append(f"{first}: {text}" if first else text)
    return found + summary.not_gated


def _limits_the_answer(problem: Problem, summary: Summary) -> bool:
    """A window that missed the SLO adds nothing to a run that did not pass it as a whole."""
    if problem.code == "window_missed":
        return summary.verdict == "pass"
    return problem.invalidates or problem.code not in MINOR_PROBLEMS


def _caveats(summary: Summary, manifest: Manifest) -> Iterator[tuple[str, Hashable, str]]:
    """Each has a subject, a key that it shares with those that differ only in their figures, and a text."""
    problems = [(result, each) for result in summary.results for each in result.problems]
    for result, problem in sorted(problems, key=lambda pair: not pair[1].invalidates):
        if _limits_the_answer(problem, summary):
            subject = subject_of(result.target, result.profile, summary)
            yield subject, (problem.code, problem.invalidates), _problem_text(problem)
    for result in summary.results:
        failures = [text for _, text in sorted(_failure_notes(result), reverse=True)]
        if failures:
            more = f" (of {result.requests.faults:,} failures in all)" if failures[1:] else ""
            yield subject_of(result.target, result.profile, summary), "failed", failures[0] + more
    if all(problem.code != "unlike_sides" for _, problem in problems):  # A gate that ends in bursts has no result.
        for target in manifest.targets:
            if keys := ", ".join(target.request_differences(manifest.targets[0])):
                yield target.label, keys, f"its requests differ from the baseline's in {keys}"
    for curve in summary.curves:
        if curve.failed_requests and not curve.replica:
            yield curve.target, "failed in bursts", f"{curve.failed_requests:,} requests of its bursts failed"
    has_targets = len({each.target for each in summary.checks}) > 1
    for check in summary.checks:
        lacks_only_time = check.verdict == "inconclusive" and check.needed_rounds  # The next step covers that.
        is_met_clause = check.verdict == "pass" and check.unit not in ("ratio", "points")  # Its note fits any run.
        if check.reason and check.verdict == summary.verdict and not (lacks_only_time or is_met_clause):
            subject = f"{check.target}, {in_words(check.rule)}" if has_targets else in_words(check.rule)
            yield subject, check.reason, check.reason


def run_warnings(summary: Summary, manifest: Manifest) -> list[str]:
    """The warnings that concern the whole run, and not a single result."""
    if manifest.ended_early:
        return [f"PARTIAL: the run ended early ({manifest.ended_early}).", *manifest.remarks]
    has_failed = any(check.verdict == "fail" for check in summary.checks)
    is_only_bursts = bool(summary.curves) and not summary.results
    may_be_short = has_failed or is_only_bursts or summary.capacity or summary.sweep
    if len(summary.results) < len(manifest.targets) * len(manifest.question.slos) and not may_be_short:
        return ["Not all of the trials that were planned are here.", *manifest.remarks]
    return manifest.remarks


def design_notes(summary: Summary) -> list[str]:
    """How the time was spent, and what the confidence intervals cover."""
    design = summary.design
    if not design or not (summary.checks or summary.comparisons or summary.capacity):
        return []
    sentences = []
    if design.load_s:
        turns = f", in which the targets took turns over {design.slices} slices" if design.slices else ""
        starts = f", with {design.starts} server {'starts' if design.starts > 1 else 'start'}" if design.starts else ""
        spent = f"at least {span(design.load_s)}" if summary.partial else span(design.load_s)
        sentences.append(f"The run spent {spent} under load{turns}{starts}.")
        if design.stopped_by == "budget":
            sentences.append("It stopped at its --budget.")
        if design.stopped_by == "decided" and summary.verdict not in ("inconclusive", "invalid"):
            sentences.append("It stopped once the answer was known.")
    sentences += design.caveats
    return [" ".join(sentences)] if sentences else []


def result_warnings(summary: Summary) -> list[str]:
    """What a reader must know before trusting a result's figures."""
    found = []
    for result in summary.results:
        subject = f"{result.target} on {result.profile}"
        for problem in result.problems:
            if problem.invalidates:
                found.append((f"{subject} is INVALID", _key(problem), problem.message))
            elif _limits_the_answer(problem, summary):
                found.append((subject, _key(problem), problem.message))
    return once_each(found)


def once_each(notes: Iterable[tuple[str, Hashable, str]]) -> list[str]:
    """Each note is a subject, a key and a text. Of those with one key, the first is given, and names the others."""
    by_key: dict[Hashable, list[tuple[str, str]]] = {}
    for subject, key, text in notes:
        by_key.setdefault(key, []).append((subject, text))
    lines = []
    for (subject, text), *others in by_key.values():
        likewise = f" (likewise for {'; '.join(name for name, _ in others)})" if others else ""
        lines.append(f"{subject}: {text}{likewise}")
    return lines


def coded_notes(result: Result) -> Iterator[tuple[Hashable, str]]:
    """Each note with a key for `once_each`. Problems that differ only in their figures have the same key."""
    for problem in sorted(result.problems, key=lambda problem: not problem.invalidates):
        yield _key(problem), _problem_text(problem)
    yield from ((note, note) for note in _other_notes(result))


def _problem_text(problem: Problem) -> str:
    return f"INVALID: {problem.message}" if problem.invalidates else problem.message


def _key(problem: Problem) -> Hashable:
    """Each invalid result is named with its own figures."""
    return object() if problem.invalidates else problem.code


def _other_notes(result: Result) -> Iterator[str]:
    yield from filter(None, [_server_note(result), _timing_note(result)])
    if result.goodput_rps is not None:
        yield f"goodput is {number(result.goodput_rps)} of the {number(result.throughput_rps)} served a second"
    if conversations := result.conversations:
        yield f"{conversations.started:,} conversations started, and a failed turn ended {conversations.failed:,}"
    yield from special_figures(result)
    if result.overloaded:
        yield f"OVERLOADED: {_overload_sign(result)}; lower the rate until it is stable"
    if result.retries and result.retries.retried:
        yield _retry_note(result.retries)
    for tenant in result.tenants:
        if refused := tenant.requests.throttled:
            yield f"{tenant.name} was throttled as intended, in {refused:,} of {tenant.requests.scheduled:,} requests"
    yield from (text for _, text in _failure_notes(result))


def special_figures(result: Result) -> Iterator[str]:
    """The figures that only some runs have, and that such a run was probably made for."""
    if cost := result.cost:
        costs = [f"{money(cost.per_thousand_requests)} per thousand requests"]
        if cost.per_million_output_tokens:
            costs.insert(0, f"{money(cost.per_million_output_tokens)} per million output tokens")
        yield f"at this throughput it costs {', and '.join(costs)}"
    if result.spikes:
        yield _spike_note(result.spikes)
    if result.audio_s_per_s:
        yield f"it served {number(result.audio_s_per_s)} seconds of audio a second"
    if result.inputs_per_request > 1:
        yield f"it served {number(result.inputs_per_s)} inputs a second"


def _failure_notes(result: Result) -> Iterator[tuple[int, str]]:
    """The count of each cause, and its note."""
    for cause, count in result.errors.items():
        faults = count - result.throttled.get(cause, 0)
        what = f"users gave up in the end ({cause})" if cause == GAVE_UP else f"failed with {cause}"
        if faults:
            yield faults, f"{faults:,} {what}, for example: {result.error_samples[cause]}"


def _overload_sign(result: Result) -> str:
    gave_up = result.retries.gave_up if result.retries else 0
    if 2 * gave_up > result.requests.faults and (result.error_rate or 0) > SHED_FRACTION:
        return "it kept users waiting until they gave up"
    return "it shed load, timed out or built a growing backlog"


def _retry_note(retries: Retries) -> str:
    causes = ", ".join(f"{count:,} with {cause}" for cause, count in retries.earlier_errors.items())
    outcome = f"{retries.retried:,} users tried again, and {retries.saved:,} of them then succeeded"
    return f"{outcome}. Their times count from the first attempt. Earlier attempts failed: {causes}"


def _spike_note(spikes: list[Recovery]) -> str:
    worst_ms = max((spike.worst_latency_ms for spike in spikes if spike.worst_latency_ms), default=None)
    times_s = [spike.recovery_s for spike in spikes if spike.recovery_s is not None]
    recovery = f"its queue was back to normal within {max(times_s, default=0):.2f} s of each"
    if missed_s := [spike.watched_s for spike in spikes if spike.recovery_s is None]:
        left = f"the {max(missed_s):.2f} s before the next spike or the trial's end"
        recovery = f"after {len(missed_s)} it had not recovered in {left}"
    return f"over {len(spikes)} spikes the worst latency was {number(worst_ms)} ms, and {recovery}"


def _server_note(result: Result) -> str | None:
    """Describe which figures a server without a batch log reports, and which it does not."""
    if not (each := result.batches) or each.source in ("batch_log", "timing") or not result.requests.ok:
        return None
    figures = {
        "mean batch": number(each.mean_size),
        "queue depth": number(each.queue_depth_mean),
        "queue wait": MISSING if each.queue_ms is None else f"{number(each.queue_ms)} ms",
        "compute time": MISSING if each.compute_ms is None else f"{number(each.compute_ms)} ms",
        "KV use": percent(each.kv_used_fraction),
        "preemptions": MISSING if each.preemptions is None else f"{each.preemptions:,}",
        "prefix-cache hits": percent(each.prefix_cache_hit_fraction),
    }
    known = ", ".join(f"{name} {figure}" for name, figure in figures.items() if figure != MISSING)
    unknown = ", ".join(name for name, figure in figures.items() if figure == MISSING)
    if each.acceptance_length is not None:
        known = ", ".join(filter(None, [known, f"acceptance length {number(each.acceptance_length)} tokens"]))
    source = f"{each.server}'s own averages" if each.server else "averages from its replies, as no metrics were found"
    return f"{source}: {known or 'none'}" + (f". Not exposed: {unknown}" if unknown else "")


def _timing_note(result: Result) -> str | None:
    """What the times of replies show about a server that has no batch log, or why they show nothing."""
    if not (timing := result.timing) or not result.requests.ok:
        return None
    if timing.reason:
        remedy = "" if result.batches else ". For the server's own figures, give --metrics-url or --batch-log"
        return f"batches could not be estimated from timing, as {timing.reason}{remedy}"
    facts = []
    if not (result.batches and result.batches.source == "metrics" and result.batches.mean_size):
        facts.append(f"mean batch {number(timing.mean_size)}")
    if timing.max_size:
        facts.append(f"limited to {timing.max_size}" if facts else f"batches are limited to {timing.max_size}")
    if step_ms := timing.step_ms:
        times = [f"{number(step_ms[size])} ms at size {size}" for size in dict.fromkeys([min(step_ms), max(step_ms)])]
        facts.append(f"a step takes {' and '.join(times)}")
    sentences = [", ".join(facts)] if facts else []
    if phases := timing.tail_phases_ms:
        shown = [phase for phase in PHASES if phase != "retrying" or phases.retrying]
        times = [f"{PHASES[phase]} {number(getattr(phases, phase))} ms" for phase in shown]
        sentences.append(f"in the slowest 5%, {', '.join(times)}")
    return f"estimated from timing: {'; '.join(sentences)}" if sentences else None
