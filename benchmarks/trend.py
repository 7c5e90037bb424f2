"""How often `bench trend` finds a change in simulated histories of four metrics: python benchmarks/trend.py"""

import numpy as np

from harness.stats.change_points import Shift, find_shifts
from harness.studies.trend import RISK

HISTORIES, METRICS = 400, 4
rng = np.random.default_rng(1)
NOISES = {
    "normal, 8%": lambda runs: rng.normal(0, 0.08, (METRICS, runs)),
    "heavy tails": lambda runs: 0.08 * rng.standard_t(3, (METRICS, runs)),
    "one night in 12 is 65% slow": lambda runs: (
        rng.normal(0, 0.02, (METRICS, runs)) + 0.5 * (rng.random(runs) < 1 / 12)
    ),
}


def shifts_in(logs: np.ndarray) -> list[Shift]:
    return find_shifts(np.exp(logs).tolist(), 0.05, RISK / METRICS)


for name, noise in NOISES.items():
    rates = [np.mean([any(map(shifts_in, noise(runs))) for _ in range(HISTORIES)]) for runs in (6, 12, 30)]
    print(f"false alarms, {name}, in 6, 12 and 30 runs:", *(f"{each:.1%}" for each in rates), flush=True)
for spread in (0.02, 0.04, 0.06):
    step = np.log(1.25) * (np.arange(12) >= 7)
    found = [[each[:2] for each in shifts_in(step + rng.normal(0, spread, 12))] for _ in range(HISTORIES)]
    print(
        f"25% more from the eighth of 12 runs, noise {spread:.0%}: named {found.count([('step', 7)]) / HISTORIES:.0%}"
    )
    creeps = [shifts_in(0.02 * np.arange(20) + rng.normal(0, spread, 20)) for _ in range(HISTORIES)]
    print(f"a creep of 2% in each of 20 runs, noise {spread:.0%}: found in {np.mean(list(map(bool, creeps))):.0%}")
