"""A server that is already running at a URL."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from harness.endpoints.readiness import Waiting
from harness.endpoints.session import Session
from harness.endpoints.target import Target
from harness.settings import Plan
from harness.traffic.rows import RequestClass


class UrlTarget(Target):
    is_started = False
    may_be_saturated = False  # it may have other users

    @contextmanager
    def open(self, classes: Sequence[RequestClass], plan: Plan, log_path: Path, waiting: Waiting) -> Iterator[Session]:
        with closing(Session(self.label, self.spec)) as session:
            session.check_server(classes, plan, waiting)
            yield session
