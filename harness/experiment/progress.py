"""What a run tells whoever is watching. This one tells nobody."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.results.folder import TrialFolder
    from harness.traffic.workload import Workload


class Progress:
    def say(self, text: str) -> None:
        pass

    def expect(self, workloads: Sequence["Workload"]) -> None:
        """The trials that are known to come next."""

    def begin(self, step: str, workload: "Workload") -> None:
        pass

    def follow(self, folder: "TrialFolder") -> None:
        """The load is about to start, and is recorded there."""

    def tick(self) -> None:
        pass

    def end(self, outcome: str) -> None:
        pass

    def close(self) -> None:
        pass
