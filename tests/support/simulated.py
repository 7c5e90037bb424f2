"""Whole studies, run by the runner's own loop on the simulator."""

from dataclasses import replace

from harness.runner.loop import run_study
from harness.settings import Plan
from harness.store.folder import ResultsFolder
from harness.store.records import RequestRecord
from harness.studies.study import Observer
from tests.support.simulated_machine import Machine, SimulatedPlayer
from tests.support.trials import formula

STEADY = {"model": "synthetic", "profile": "steady", "stream": False}
DECODER = "continuous:model=synthetic-decoder"
PRODUCTION = {"model": None, "stream": None, "prompt_tokens": "1000-2000", "output_tokens": "200-400", "rate": 2}
PRODUCTION_COST = formula("decoder", step=20, sequence=0.25, prompt_token=0.08)


class Listener(Observer):
    def __init__(self):
        self.lines = []

    def say(self, text):
        self.lines.append(text)


def simulate(study_class, *targets, cost=None, machine=None, **settings):
    """Each step takes 10 ms, whatever its size, and the network takes 0.2 ms."""
    study = study_class.prepare(targets, Plan.of(**STEADY | settings), Observer())
    return study, run_study(study, SimulatedPlayer(cost or formula(step=10), machine=machine or Machine()))


def play_sizing(study, player):
    """Play all that comes before the measured load."""
    digests = []
    while not (trials := study.next(digests))[0].round:
        digests += player(trials)
    return digests


def store(path, study, digests):
    """Write a results folder. The simulator leaves out the fields of a record that it knows nothing of."""
    missing = dict.fromkeys(name for name in RequestRecord.__struct_fields__ if name not in digests[0].records)
    results = ResultsFolder.create(path, "")
    results.write_run(study.manifest, [replace(each, records=each.records.assign(**missing)) for each in digests])
    return results


def summary(*arguments, **settings):
    study, digests = simulate(*arguments, **settings)
    return study.judge(digests).summary
