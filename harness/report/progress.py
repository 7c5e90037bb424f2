"""Progress on standard error: a line for each trial and, on a terminal, a bar while it runs."""

import time

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from harness.report.text import printable

START_UP_S = 3


class TerminalProgress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        # Drawn only on `tick`: a refresh thread would take the generator's core ten times a second.
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._step = ""
        self._began_s = self._expected_s = 0.0

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    def begin(self, step: str, expected_s: float) -> None:
        self._step, self._began_s, self._expected_s = f"  {printable(step)}", time.monotonic(), expected_s + START_UP_S
        if self._console.is_terminal:
            self._live.start()

    def tick(self) -> None:
        elapsed_s = time.monotonic() - self._began_s
        line = Table.grid(padding=(0, 2))
        bar = ProgressBar(total=1, completed=min(0.97, elapsed_s / self._expected_s), width=30)
        line.add_row(Text(self._step), bar, f"{elapsed_s:.0f} s")
        self._live.update(line, refresh=self._live.is_started)

    def end(self, outcome: str) -> None:
        self.close()
        self.say(f"{self._step:<26} {outcome}")

    def close(self) -> None:
        self._live.update("")
        self._live.stop()
