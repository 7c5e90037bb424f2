"""The sentence that gives a verdict, and the sentences that back it up."""

from harness.analysis.findings.relevance import explains, metric_name
from harness.report import checks, differences, notes, recovery, replica_needs, replies, statements
from harness.report.text import Detail, number, percent
from harness.store.manifest import Manifest
from harness.store.summary import FINISHES, NOT_OVERLOADED, STAYS_UP, WRONG_RATE, Check, Summary, Verdict, in_words
from harness.values import in_series

MAX_MISSES = 3


def headline_and_reasons(verdict: Verdict | None, summary: Summary, manifest: Manifest) -> tuple[str, list[str]]:
    """The headline has no full stop, and every reason has one."""
    sentences = statements.of_summary(summary)
    has_crashed = any(check.rule == STAYS_UP and check.verdict == "fail" for check in summary.checks)
    is_one_search = len(summary.capacity) == 1 and summary.capacity[0].verdict == verdict and not has_crashed
    is_one_finding = (summary.tuning or is_one_search) and not replies.failures(summary)
    if verdict and verdict != "invalid" and is_one_finding:
        lengths = statements.lengths_of(summary.capacity) if summary.tuning else ""
        headline = f"{verdict.upper()}: {sentences.pop(0).removesuffix('.')}{lengths}"
    elif verdict:
        lengths = statements.lengths_of(summary.capacity)
        headline = f"{verdict.upper()}: {_verdict_text(verdict, summary, manifest)}{lengths}"
    else:
        sentences = sentences or statements.of_results(summary) or ["Nothing was measured."]
        headline = sentences.pop(0)
    if verdict == "pass" and len(summary.capacity) == 1:
        headline += recovery.caveat(summary.capacity[0])
    for each in summary.capacity:
        sentences += recovery.sentences(each, f"{each.target} on {each.profile}" if summary.capacity[1:] else "it")
    reasons = [*_provisos(verdict, summary, manifest), *_sizes(verdict, summary, manifest), *_causes(summary, manifest)]
    return headline.removesuffix("."), [*reasons, *sentences, *_circumstances(verdict, summary, manifest)]


def _causes(summary: Summary, manifest: Manifest) -> list[str]:
    """Why the verdict is what it is. To give another kind of cause, add its sentences here."""
    on_replies = list(replies.sentences(summary, manifest.question.verifies))
    if replies.failures(summary):  # The speed of wrong replies needs no explaining.
        return on_replies
    return [*_gate_failure(summary, manifest), *_clause_failure(summary, manifest), *on_replies]


def _verdict_text(verdict: Verdict, summary: Summary, manifest: Manifest) -> str:
    deciding = [check for check in summary.checks if check.verdict == verdict]
    if verdict == "invalid":
        if manifest.ended_early or any(check.rule == FINISHES for check in deciding):
            return "the run ended early, so nothing passes"
        return "the measurement cannot be trusted, so nothing was proven"
    if crashed := [check.target for check in deciding if check.rule == STAYS_UP and verdict == "fail"]:
        return f"{in_series(crashed)} crashed under load"
    if wrong := [check.target for check in replies.failures(summary)]:
        return f"{'the candidate' if checks.is_gate(summary) else in_series(wrong)} gives wrong replies"
    if summary.sweep:
        return "no point met the SLO"
    if summary.capacity:
        found = sum(bool(each.max_rps) for each in summary.capacity)
        return f"{found} of {len(summary.capacity)} searches confirmed a rate that meets the SLO"
    if verdict == "pass":
        return _promise(summary, manifest)
    count = f" ({len(deciding)} of {len(summary.checks)} checks)" if len(summary.checks) > 1 else ""
    if verdict == "inconclusive":
        if all(map(checks.is_tolerance, deciding)):
            metrics = in_series(each.metric or each.rule for each in deciding)
            return f"could not tell whether the change in {metrics} is within its tolerance{count}"
        return f"could not show {in_series(map(checks.subject_of, deciding))} to hold or fail{count}"
    if check := _failed_tolerance(summary):
        before, after = checks.sides_of(check)
        metric = f"{check.metric} ({check.point})" if check.point else check.metric
        where = f" on {check.profile}" if len({each.profile for each in summary.checks}) > 1 else ""
        change = f"changed by {checks.value_of(check)}, from {before} to {after}"
        return f"{metric}{where} {change}, beyond the tolerance {check.rule}"
    broken = in_series(map(checks.subject_of, deciding))
    if checks.is_gate(summary):
        return f"the candidate misses {broken}{count}"
    targets = list(dict.fromkeys(check.target for check in deciding))
    if all(check.rule == NOT_OVERLOADED for check in deciding):
        return f"{in_series(targets)} {'were' if targets[1:] else 'was'} overloaded{count}"
    return f"{in_series(targets)} {'miss' if targets[1:] else 'misses'} {broken}{count}"


def _promise(summary: Summary, manifest: Manifest) -> str:
    """Every limit that was shown to hold, and under what load. Profiles with the same limits are named together."""
    profiles = dict.fromkeys(check.profile for check in summary.checks)
    targets = dict.fromkeys(check.target for check in summary.checks)
    loads_by_claim: dict[str, list[str]] = {}
    for profile in profiles:
        own = [check for check in summary.checks if check.profile == profile and check.metric]
        tolerances = in_series(check.rule for check in own if checks.is_tolerance(check))
        limits = [check for check in own if not checks.is_tolerance(check)]
        clauses = in_series(_clause_in_words(check) for check in limits if not _is_of_windows(check, manifest))
        if any(_is_of_windows(check, manifest) for check in limits):
            clauses += f", overall and in each {manifest.question.slo_window_s:g} s"
        claims = [f"is within {tolerances}"] if tolerances else []
        if clauses:
            claims.append(f"meets {clauses}")
        load = _load(profile, summary, manifest)
        if len(profiles) > 1:
            load = f"on {profile} {load}".rstrip()
        loads_by_claim.setdefault(", and ".join(claims) or "passes every check", []).append(load)
    subject = "every target" if len(targets) > 1 else in_series(targets)
    if checks.is_gate(summary):
        subject = "the candidate"
    promises = (", ".join(filter(None, [claim, *loads])) for claim, loads in loads_by_claim.items())
    return f"{subject} {'; it '.join(promises)}"


def _clause_in_words(check: Check) -> str:
    """The check of replies has a limit even if the user gave none."""
    return f"{WRONG_RATE}<{check.limit:.0%}" if check.rule == WRONG_RATE else check.rule


def _load(profile: str, summary: Summary, manifest: Manifest) -> str:
    """A gate whose traffic was played in slices may have no result, so its profile's settings stand in."""
    results = [each for each in summary.results if each.profile == profile]
    loads = [_pace(each.concurrency, each.rate_rps or each.offered_rps) for each in results]
    if not loads:
        stated = [each.settings for each in manifest.profiles if each.name == profile]
        loads = [_pace(settings.get("concurrency"), settings.get("rate")) for settings in stated]
    bursts = [each.largest_burst for each in summary.curves if each.profile == profile and each.points]
    if bursts and checks.is_gate(summary):
        loads.append(f"in bursts of up to {min(bursts):,}")
    return in_series(filter(None, loads))


def _pace(concurrency: int | None, rate_rps: float | None) -> str | None:
    if concurrency:
        return f"with {concurrency:,} in flight"
    return f"at {number(rate_rps)} requests a second" if rate_rps else None


def _failed_tolerance(summary: Summary) -> Check | None:
    failed = (check for check in summary.checks if check.verdict == "fail" and check.value is not None)
    return next(filter(checks.is_tolerance, failed), None)


def _gate_failure(summary: Summary, manifest: Manifest) -> list[str]:
    failed = [check for check in summary.checks if check.verdict == "fail"]
    if not failed:
        return []
    named = _failed_tolerance(summary)
    sentences = differences.failure_cause(named or failed[0], summary, manifest)
    others = [in_words(each.rule) for each in failed if named and each.rule != named.rule]
    return [*sentences, f"Also failed: {in_series(others)}."] if others else sentences


def _clause_failure(summary: Summary, manifest: Manifest) -> list[str]:
    """A finding that explains a missed limit on a time gives its cause. Without one, the result's figures must."""
    check = checks.deciding(summary, "fail")
    if not check or check.unit != "ms" or check.value is None or summary.capacity or _is_of_windows(check, manifest):
        return []
    own = [each for each in summary.findings if (each.target, each.profile) == (check.target, check.profile)]
    if any(explains(each, check) for each in own):
        return []
    name = metric_name(check.rule)
    if name == "latency":
        return [notes.observation(each) for each in own if each.code == "largest_part"]
    results = (each for each in summary.results if (each.target, each.profile) == (check.target, check.profile))
    times = getattr(next(results, None), f"{name}_ms", None)
    is_whole_tail = check.metric in (f"{name}.p90", f"{name}.p95", f"{name}.p99")
    if not (times and times.p50 and check.limit and is_whole_tail):
        return []
    if times.p50 > check.limit:
        return [f"Most requests miss it: the median was {number(times.p50)} ms."]
    return [f"Only the tail misses it: the median was {number(times.p50)} ms."]


def _is_of_windows(check: Check, manifest: Manifest) -> bool:
    is_of_whole_run = check.rule in manifest.question.slos.get(check.profile, []) or check.metric == WRONG_RATE
    return bool(manifest.question.slo_window_s) and not is_of_whole_run


def _sizes(verdict: Verdict | None, summary: Summary, manifest: Manifest) -> list[str]:
    """How far the figures that decided are from their limits. For a pass, that is the nearest one."""
    if summary.tuning or summary.capacity:
        return []
    measured = [each for each in summary.checks if each.verdict == verdict and each.value is not None]
    measured = [each for each in measured if each.rule != WRONG_RATE]  # Its limit is no allowance of the user's.
    measured.sort(key=checks.share_of_limit, reverse=True)
    if verdict == "pass":
        measured.sort(key=lambda each: not each.value)  # That nothing failed says least.
        return [f"Nearest to its limit: {_size(each, summary, manifest)}." for each in measured[:1]]
    measured = [each for each in measured if each.value or verdict == "fail"]
    if verdict == "fail":  # The headline has the size of a gate's failure.
        measured = [each for each in measured if not checks.is_tolerance(each)]
    sentences = [f"The {_size(each, summary, manifest)}." for each in measured[:MAX_MISSES]]
    sentences[1:] = map(Detail, sentences[1:])  # The table of checks has them.
    if verdict == "inconclusive" and any(map(checks.is_tolerance, measured)):
        sentences.insert(1, checks.HOW_TOLERANCES_PASS)
    return sentences


def _size(check: Check, summary: Summary, manifest: Manifest) -> str:
    assert check.value is not None
    subject = f"{check.metric} ({check.point})" if check.point else str(check.metric)
    if len({each.target for each in summary.checks}) > 1:
        subject += f" of {check.target}"
    if len({each.profile for each in summary.checks}) > 1:
        subject += f" on {check.profile}"
    value, limit = checks.value_of(check), checks.figure(check.limit, check.unit)
    if checks.is_tolerance(check):
        interval = "" if check.low is None and check.high is None else f" (interval {checks.interval(check)})"
        return f"{subject} changed by {value}{interval}, where {limit} is allowed"
    if _is_of_windows(check, manifest):
        subject += " in its worst window"
    if check.unit == "per_s":
        return f"{subject} was {value}, where {check.rule} needs {limit}"
    share = checks.share_of_limit(check)
    size = f"{share:.1f} times" if share >= 2 else f"{percent(share)} of"
    return f"{subject} was {value}, {size} the limit of {check.rule}"


def _provisos(verdict: Verdict | None, summary: Summary, manifest: Manifest) -> list[str]:
    """What a reader needs in order to read the verdict rightly. It comes first, so that no screen leaves it out."""
    sentences = replica_needs.on_estimated_sizes(summary)
    if verdict == "inconclusive" and manifest.question.on_inconclusive:
        sentences.append(f"By --on-inconclusive, the exit code is that of a {manifest.question.on_inconclusive}.")
    if summary.earlier_verdict:
        today = verdict.upper() if verdict else "no verdict"
        earlier = summary.earlier_verdict.upper()
        sentences.append(f"An earlier release gave these trials {earlier}, and today's rules give {today}.")
    return sentences


def _circumstances(verdict: Verdict | None, summary: Summary, manifest: Manifest) -> list[str]:
    sentences: list[str] = []
    clauses = [each.rule for each in summary.checks if each.unit]
    if clauses and (summary.tuning or summary.capacity):
        sentences.append(f"The SLO is {in_series(clauses)}.")
    codes = {problem.code for result in summary.results for problem in result.problems}
    if verdict not in (None, "pass") and codes & {"busy_host", "another_run"}:
        sentences.append(Detail("The machine was busy with other work."))
    if checks.is_gate(summary):
        sentences.append(f"The candidate is {manifest.targets[1].label}, and the baseline {manifest.targets[0].label}.")
    return sentences
