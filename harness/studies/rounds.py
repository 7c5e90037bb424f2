"""The one loop of a study: play, look, and stop when the answer is known or a limit is reached."""

from collections.abc import Callable, Mapping, Sequence

from harness.analysis.digest import Digest
from harness.endpoints.target import Target
from harness.studies.experiment import Experiment
from harness.studies.study import PlannedTrial, Script
from harness.studies.verify import verify
from harness.studies.work import Work

Wanted = Mapping[Work, Sequence[Target]]
"""The work that may still change the answer, each with the targets that are to play it."""


def play_rounds(experiment: Experiment, wanted: Wanted, look: Callable[[], Wanted]) -> Script[None]:
    """Targets that are up together are looked at after each piece of work, and others after a whole round."""
    design = experiment.design
    works = list(wanted)
    steps = [[each] for each in works] if design.order == "together" else [works]
    for number in range(1, design.looks[-1] + 1):
        times_s = _share_time(experiment, list(wanted), number)
        renewed = set() if number in design.restart_rounds else {each.label for each in experiment.targets}
        has_played = False
        for step in steps:
            chosen = {each: wanted[each] for each in step if each in wanted}
            played = yield from _play_step(experiment, chosen, number, times_s, renewed)
            has_played = has_played or bool(played)
            if played and (number in design.looks or any(each.crashed for each in played)):
                wanted = look()
            if not wanted:
                return experiment.stop("decided")
        if all(each.rounds_played >= design.looks[-1] for each in wanted):
            break
        if not has_played:
            return experiment.stop("budget")
    return experiment.stop(design.limit)


def _share_time(experiment: Experiment, works: Sequence[Work], number: int) -> dict[Work, float]:
    """A round may use what earlier ones left. No work takes the time that another needs at least."""
    round_s = experiment.design.round_s
    time_s = min(experiment.left_s, max(round_s / 2, number * round_s - experiment.spent_s))
    spare_s = max(0, time_s - sum(each.least_s for each in works))
    weights = sum(each.weight for each in works)
    return {each: min(time_s * each.weight / weights, each.least_s + spare_s) for each in works}


def _play_step(
    experiment: Experiment, wanted: Wanted, number: int, times_s: Mapping[Work, float], renewed: set[str]
) -> Script[list[Digest]]:
    """`renewed` holds the targets that need no new process in this round, or have had it."""
    planned: dict[Work, list[PlannedTrial]] = {}
    left_s = experiment.left_s
    for work, targets in wanted.items():
        planned[work], needed_s = work.plan(number, targets, times_s.get(work, 0), left_s)
        left_s -= needed_s
    trials = [each for own in planned.values() for each in own]
    if experiment.design.order == "together":
        groups = [trials] if trials and trials[0].turns else [[each] for each in experiment.shuffled(trials)]
    else:  # The order A B, B A takes the fewest starts, and cancels a steady drift.
        targets = experiment.targets if number % 2 else experiment.targets[::-1]
        groups = [[each] for target in targets for each in trials if each.target is target]
    played: list[Digest] = []
    for group in groups:
        restarting = [each.renewed() if each.target.label not in renewed else each for each in group]
        renewed.update(each.target.label for each in group)
        digests = yield from experiment.play(*restarting)
        played += digests
        if group[0].role == "measured":
            yield from verify(experiment, group[0], digests[0])
    for work, own in planned.items():
        kinds = {(each.workload.name, each.role) for each in own}
        work.note([each for each in played if (each.info.profile, each.info.role) in kinds])
    return played
