"""The thread that exports. The run only tells it which files to follow, and waits a little for it at the end."""

import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from harness.errors import InputError
from harness.runner.export.figures import Figure, of_summary
from harness.runner.export.live import LiveTrial
from harness.runner.export.pushgateway import PushgatewaySender
from harness.runner.looks import yield_to_the_load
from harness.store.outcome import Outcome, overall_verdict
from harness.store.records import TrialInfo

EVERY_S, TIMEOUT_S = 5, 3
LAST_WAIT_S, LAST_WAIT_AFTER_FAILURE_S = 5, 1
PLACES = "use a Pushgateway's /metrics/job/NAME, or Prometheus's /api/v1/otlp/v1/metrics with its OTLP receiver on"

THREAD = "batchlens-export"
LOGGERS = ("httpx", "opentelemetry.exporter.otlp.proto.http.metric_exporter", "opentelemetry.util.re")
"""These would print the URL or a header, which may hold a secret."""


class Exporter:
    """This base class exports nothing."""

    def start(self, run: str) -> None:
        """`run` is the label that tells this run's figures from those of others."""

    @contextmanager
    def following(self, trials: Iterable[tuple[TrialInfo, Path]]) -> Iterator[None]:
        """The load of these trials runs inside the block, and their records appear in these files."""
        yield

    def finish(self, outcome: Outcome | None) -> None:
        pass


class UrlExporter(Exporter):
    def __init__(self, url: str, say: Callable[[str], None]) -> None:
        for name in LOGGERS:
            logging.getLogger(name).addFilter(_is_from_another_thread)
        self._send = _sender_to(url)
        self._host = urlsplit(url).netloc.rpartition("@")[2]
        self._say = say
        self._run = ""
        self._thread = threading.Thread(target=self._work, name=THREAD, daemon=True)
        self._coming: deque[LiveTrial] = deque()
        self._trials: list[LiveTrial] = []
        self._counts: Counter[tuple[str, str, str, str]] = Counter()
        self._result: list[Figure] = []
        self._is_over = threading.Event()
        self._is_failing = False
        self._warning = threading.Lock()
        """Whoever takes it may warn. It is never released."""

    def start(self, run: str) -> None:
        self._run = run
        self._thread.start()

    @contextmanager
    def following(self, trials: Iterable[tuple[TrialInfo, Path]]) -> Iterator[None]:
        followed = [LiveTrial(info, path) for info, path in trials]
        self._coming.extend(followed)
        try:
            yield
        finally:
            for trial in followed:
                trial.has_ended = True

    def finish(self, outcome: Outcome | None) -> None:
        if not self._thread.is_alive():
            return
        if outcome is not None:
            self._result = list(of_summary(outcome.summary, overall_verdict(outcome.summary, outcome.error)))
        self._is_over.set()
        self._thread.join(LAST_WAIT_AFTER_FAILURE_S if self._is_failing else LAST_WAIT_S)
        if self._thread.is_alive():
            self._warn("did not take the result in time")

    def _work(self) -> None:
        """The first export comes at once, so that the user soon hears of a wrong URL."""
        yield_to_the_load()
        while not self._is_over.is_set():
            self._export([Figure("running", {}, 1), *self._live_figures()])
            self._is_over.wait(EVERY_S)
        if self._result:
            self._export(self._result, is_result=True)
        self._export([Figure("running", {}, 0), *self._live_figures()])

    def _live_figures(self) -> Iterator[Figure]:
        while self._coming:
            self._trials.append(self._coming.popleft())
        for trial in list(self._trials):
            has_ended = trial.has_ended  # This is read first, so that no record comes after the last look at the file.
            now_unix_s = time.time()
            for outcome, count in trial.catch_up().items():
                self._counts[trial.info.target, trial.info.profile, trial.info.role, outcome] += count
            if has_ended:
                trial.close()
                self._trials.remove(trial)
            else:
                yield from trial.recent_figures(now_unix_s)
        for (target, profile, role, outcome), count in self._counts.items():
            labels = {"target": target, "profile": profile, "role": role, "outcome": outcome}
            yield Figure("live_requests_total", labels, count, is_counter=True)

    def _export(self, figures: list[Figure], is_result: bool = False) -> None:
        by_name = defaultdict(list)
        for figure in figures:
            by_name[f"batchlens_{figure.name}"].append(figure._replace(labels={"run": self._run, **figure.labels}))
        try:
            status = self._send(by_name, is_result)
        except Exception:  # Its text may hold the URL or a header, so it is never shown.
            cause = "gave no answer (check its address, its certificate and any headers)"
        else:
            cause = "" if 200 <= status < 300 else f"answered HTTP {status}"
            if status in (404, 405):
                cause += f" ({PLACES})"
        self._is_failing = bool(cause)
        if cause:
            self._warn(cause)

    def _warn(self, cause: str) -> None:
        if self._warning.acquire(blocking=False):
            self._say(f"--export: {self._host} {cause}. Only its copy of the figures is affected.")


def _sender_to(url: str) -> Callable[[Mapping[str, Sequence[Figure]], bool], int]:
    """The function returns the status of the reply, and raises if there is none."""
    parts = urlsplit(url)
    if "/metrics/job" in parts.path:
        return PushgatewaySender(url, TIMEOUT_S).send
    try:
        from harness.runner.export.otlp import OtlpSender
    except ImportError:
        remedy = "run pip install opentelemetry-exporter-otlp-proto-http"
        raise InputError(f"--export over OTLP needs OpenTelemetry's client: {remedy}") from None
    if parts.path in ("", "/"):
        url = parts._replace(path="/v1/metrics").geturl()
    return OtlpSender(url, TIMEOUT_S).send


def _is_from_another_thread(_: logging.LogRecord) -> bool:
    return threading.current_thread().name != THREAD
