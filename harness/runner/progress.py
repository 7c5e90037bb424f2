"""The progress of a run: what the study says, and the state of the current trial."""

import time
from collections import deque
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from harness.report.text import inert, printable
from harness.runner.watch import LiveFigures
from harness.store.folder import TrialFolder
from harness.studies.study import Observer
from harness.traffic.workload import Workload
from harness.values import span


class Progress(Observer):
    """This base class shows nothing, which is what the Python API wants."""

    def now_s(self) -> float:
        return time.monotonic()

    def begin(self, step: str, workload: Workload, trials: int) -> None:
        """One trial is about to start, or several that take turns."""

    def follow(self, folder: TrialFolder) -> None:
        """The load is about to start, and its records will appear in this folder."""

    def tick(self) -> None:
        pass

    def end(self, outcome: str) -> None:
        pass

    def close(self) -> None:
        pass


DRAW_EVERY_S, LINE_EVERY_S = 0.9, 10
RECENT_LINES = 12


class TerminalProgress(Progress):
    """A terminal shows the latest lines until `close`, and then erases them. A log keeps every line."""

    def __init__(self, keeps_lines: bool) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._is_live = self._console.is_terminal and not self._console.is_dumb_terminal
        # It is drawn only on `tick`, because a refresh thread would take the generator's core ten times a second.
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._keeps_lines = keeps_lines or not self._is_live
        self._recent: deque[Text] = deque(maxlen=RECENT_LINES)
        self._status: list[RenderableType] = []
        self._coming: deque[Workload] = deque()
        self._workload: Workload | None = None
        self._figures: LiveFigures | None = None
        self._step = self._scope = ""
        self._began_s = self._read_s = self._said_s = 0.0
        self._overhead_s, self._trials = 1.0, 1
        self._limit_s: float | None = None

    def say(self, text: str) -> None:
        line = inert(printable(text))
        if self._keeps_lines:
            self._console.print(line, soft_wrap=True)
        else:
            self._recent.append(Text(line))
            self._draw()

    def expect(self, workloads: Sequence[Workload]) -> None:
        self._coming = deque(workloads)

    def limit(self, load_left_s: float) -> None:
        self._limit_s = load_left_s

    def begin(self, step: str, workload: Workload, trials: int) -> None:
        self._trials = trials
        self._step, self._workload, self._figures = f"  {printable(step)}", workload, None
        self._began_s = self._said_s = time.monotonic()
        self._scope = f" of {workload.name}" if self._coming else " of this trial"
        if self._coming:
            self._coming.popleft()

    def follow(self, folder: TrialFolder) -> None:
        assert self._workload
        self._figures = LiveFigures(folder, self._workload)

    def tick(self) -> None:
        if not self._workload or (now_s := time.monotonic()) < self._read_s + DRAW_EVERY_S:
            return
        self._read_s = now_s
        if self._figures:
            self._figures.update()
        elapsed_s, expected_s = now_s - self._began_s, self._trials * self._expected_s(self._workload)
        left_s = max(1, expected_s - elapsed_s) + sum(map(self._expected_s, self._coming))
        if self._limit_s is not None:
            timing = f"at most {span(max(1, self._limit_s - elapsed_s))} of load left in all"
        elif self._workload.concurrency and self._workload.requests:  # Its length is not known in advance.
            timing = f"{elapsed_s:.0f} s"
        else:
            timing = f"{span(left_s)} left{self._scope}"
        figures = str(self._figures or ("starting" if self._trials == 1 else f"{self._trials} targets"))
        if self._is_live:
            line = Table.grid(padding=(0, 2))
            bar = ProgressBar(total=1, completed=min(0.97, elapsed_s / expected_s), width=20)
            line.add_row(Text(self._step, no_wrap=True, overflow="ellipsis"), bar, Text(printable(timing)))
            self._status = [line, Text(f"    {figures}")]
            self._draw()
        elif now_s >= self._said_s + LINE_EVERY_S:
            self._said_s = now_s
            self.say(f"{self._step}: {timing}; {figures}")

    def end(self, outcome: str) -> None:
        assert self._workload
        took_s = (time.monotonic() - self._began_s) / self._trials
        if self._limit_s is not None:
            self._limit_s -= self._trials * min(took_s, self._expected_s(self._workload) - self._overhead_s)
        self._overhead_s = max(0, self._overhead_s + took_s - self._expected_s(self._workload))
        self._workload = self._figures = None
        self._status = []
        self._draw()
        self.say(f"{self._step:<26} {outcome}")

    def close(self) -> None:
        """What is said after this is about how the run ended, so it stays."""
        self._workload = self._figures = None
        self._keeps_lines = True
        self._live.update("")
        self._live.stop()

    def _draw(self) -> None:
        if self._is_live:
            self._live.start()
            self._live.update(Group(*self._recent, *self._status), refresh=True)

    def _expected_s(self, workload: Workload) -> float:
        return workload.timing.warmup_s + workload.timing.duration_s + self._overhead_s
