"""Measure SLO runs and capacity searches on requests of ten seconds, against long steady runs of the same server.

These servers only sleep, so the runs of each experiment go side by side.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from runs import main
from verdicts import PRODUCTION_TRAFFIC, live, production_server

SLO = "--slo 'ttft.p95<1s' --slo 'tpot.p95<50ms'"
CONVERSATIONS = "--turns 4"
STEADY = "--warmup 120 --duration 1200 --cooldown 30"
"""With a warm-up of the user's own, the schedule is left to chance."""
STAGGER_S = 20
"""The runs start this far apart, so that they do not all compute their verdicts at once."""
CAPACITY_RPS, CONVERSATION_CAPACITY_RPS = 2.5, 0.27


def on_own_server(command: str, flags: str, seed: int) -> dict[str, Any]:
    time.sleep(STAGGER_S * (seed - 1))
    with production_server({}) as url:
        return live(f"{command} {url} {PRODUCTION_TRAFFIC} {flags}", seed, f"{command} {flags}: ")[0]


def side_by_side(command: str, each_flags: list[str]) -> list[dict[str, Any]]:
    with ThreadPoolExecutor(len(each_flags)) as pool:
        return list(pool.map(partial(on_own_server, command), each_flags, range(1, len(each_flags) + 1)))


def steady(traffic: str, rates_rps: list[float]) -> None:
    for summary in side_by_side("run", [f"{traffic} --rate {each} {STEADY}" for each in rates_rps]):
        [result] = summary["results"]
        figures = f"TPOT p95 {result['tpot_ms']['p95']:.1f} ms, TTFT p95 {result['ttft_ms']['p95']:.0f} ms"
        print(f"    {result['rate_rps']}/s, of which {result['offered_rps']:.3f} requests/s came: {figures}")


def searches(traffic: str) -> None:
    for summary in side_by_side("capacity", [f"{traffic} {SLO}"] * 5):
        [found] = summary["capacity"]
        print("   ", *(f"{key} {found[key]}" for key in ("predicted_rps", "max_rps", "estimated_rps", "upper_rps")))


def slos(traffic: str, capacity_rps: float) -> None:
    side_by_side("run", [f"{traffic} {SLO} --rate {share * capacity_rps:.3g}" for share in (0.75, 1.25)])


if __name__ == "__main__":
    main(
        {
            "steady": partial(steady, "", [1.88, 2.5]),
            "searches": partial(searches, ""),
            "slos": partial(slos, "", CAPACITY_RPS),
            "steady-conversations": partial(steady, CONVERSATIONS, [0.203, 0.27]),
            "searches-conversations": partial(searches, CONVERSATIONS),
            "slos-conversations": partial(slos, CONVERSATIONS, CONVERSATION_CAPACITY_RPS),
        }
    )
