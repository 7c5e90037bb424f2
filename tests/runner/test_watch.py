"""The figures of the progress display."""

from types import SimpleNamespace

import numpy as np
import pytest

from harness.runner import watch
from harness.store.folder import TrialFolder
from harness.traffic.schedule import SCHEDULE_ROW
from tests.support.traffic import workload

FIRST_REPLY = '{"phase":"measured","due_s":0,"first_output_s":1,"last_output_s":1,"ended_s":1,"error":null}\n'


@pytest.mark.parametrize(("second_due_s", "is_silent"), [(2, True), (9, False)])
def test_a_gap_between_arrivals_is_not_a_silent_server(tmp_path, monkeypatch, second_due_s, is_silent):
    clock = SimpleNamespace(now_s=0)
    monkeypatch.setattr(watch, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    folder, schedule = TrialFolder(tmp_path), np.zeros(2, SCHEDULE_ROW)
    schedule["due_s"] = [0, second_due_s]
    schedule.tofile(folder.schedule_path)
    figures = watch.LiveFigures(folder, workload("steady", rate_rps=1))
    folder.lines_path("requests").write_text(FIRST_REPLY)
    for now_s in (1, 10):
        clock.now_s = now_s
        figures.update()
    assert "1 in flight" in str(figures)
    assert ("NO REPLY" in str(figures)) == is_silent
