"""The progress of a run: what the study says, and the state of the current trial."""

import time
import warnings
from collections import deque
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from harness.report.names import in_text, short_names
from harness.report.text import inert, printable
from harness.runner.time_left import TimeLeft
from harness.runner.watch import LiveFigures
from harness.store.folder import TrialFolder
from harness.store.manifest import TargetInfo
from harness.studies.study import Observer, PlannedTrial
from harness.traffic.workload import Workload


class Progress(Observer):
    """This base class shows nothing but warnings, which is what the Python API wants."""

    def now_s(self) -> float:
        return time.monotonic()

    def warn(self, text: str) -> None:
        """Unlike what is said, this stays on the screen. Any thread may call it."""
        warnings.warn(text, stacklevel=2)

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
        # It is not drawn by a refresh thread, which would take the generator's core ten times a second.
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._keeps_lines = keeps_lines or not self._is_live
        self._recent: deque[Text] = deque(maxlen=RECENT_LINES)
        self._status: list[RenderableType] = []
        self._short_names: dict[str, str] = {}
        self._announced: Sequence[PlannedTrial] = ()
        self._time_left = TimeLeft()
        self._workload: Workload | None = None
        self._figures: LiveFigures | None = None
        self._step = ""
        self._trials = 1
        self._read_s = self._said_s = 0.0

    def say(self, text: str) -> None:
        self._show(in_text(text, self._short_names))

    def warn(self, text: str) -> None:
        self._console.print(inert(printable(f"warning: {text}")), soft_wrap=True)

    def announce(self, trials: Sequence[PlannedTrial], targets: Sequence[TargetInfo]) -> None:
        self._announced = trials
        self._short_names = short_names(targets)

    def expect(self, workloads: Sequence[Workload]) -> None:
        self._time_left.expect(workloads)

    def limit(self, load_left_s: float) -> None:
        self._time_left.limit(load_left_s)

    def begin(self, step: str, workload: Workload, trials: int) -> None:
        self._step = f"  {printable(in_text(step, self._short_names))}"
        self._workload, self._trials = workload, trials
        self._figures = None
        self._said_s = self.now_s()
        planned = next(each for each in self._announced if each.workload is workload)
        self._time_left.begin(planned, trials, self.now_s())

    def follow(self, folder: TrialFolder) -> None:
        assert self._workload
        self._figures = LiveFigures(folder, self._workload)
        self._time_left.load_starts(self.now_s())

    def tick(self) -> None:
        now_s = self.now_s()
        if not self._workload or now_s < self._read_s + DRAW_EVERY_S:
            return
        self._read_s = now_s
        figures = "starting" if self._trials == 1 else f"{self._trials} targets"
        if self._figures:
            self._figures.update()
            self._time_left.saw_latency(self._figures.slowest_s)
            figures = str(self._figures)
        timing = self._time_left.in_words(now_s)
        if self._is_live:
            bar = ProgressBar(total=1, completed=self._time_left.done_fraction(now_s) or 0, width=20)
            line = Table.grid(padding=(0, 2))
            line.add_row(Text(self._step, no_wrap=True, overflow="ellipsis"), bar)
            self._status = [line, Text(f"    {printable(timing)}"), Text(f"    {figures}")]
            self._draw()
        elif now_s >= self._said_s + LINE_EVERY_S:
            self._said_s = now_s
            self._show(f"{self._step}: {timing}; {figures}")

    def end(self, outcome: str) -> None:
        self._time_left.end(self.now_s())
        self._workload = self._figures = None
        self._status = []
        self._draw()
        self._show(f"{self._step:<26} {outcome}")

    def close(self) -> None:
        """What is said after this is about how the run ended, so it stays."""
        self._workload = self._figures = None
        self._keeps_lines = True
        self._live.update("")
        self._live.stop()

    def _show(self, text: str) -> None:
        line = inert(printable(text))
        if self._keeps_lines:
            self._console.print(line, soft_wrap=True)
        else:
            self._recent.append(Text(line))
            self._draw()

    def _draw(self) -> None:
        if self._is_live:
            self._live.start()
            self._live.update(Group(*self._recent, *self._status), refresh=True)
