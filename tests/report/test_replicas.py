"""The tables by replica, in every output."""

import csv
import io

import pytest

from harness.analysis.digest import Digest
from tests.support.reports import NASTY, stored
from tests.support.routed import behind_a_router, one_slow


@pytest.mark.slow
def test_every_output_has_each_replica_and_its_name_stays_text(tmp_path):
    made = behind_a_router(one_slow())
    made = Digest(made.info, made.records.assign(replica=made.records.replica.replace("r1", NASTY)))
    outcome = stored(tmp_path / "out", [made], command="run")
    page = (outcome.folder / "report.html").read_text()
    for text in (outcome.text, page, (outcome.folder / "summary.md").read_text()):
        assert "the 3 replicas, by a header" in text
        assert "1.50×" in text
        assert "\x1b" not in text
    assert "<img src=x" not in page
    assert "The time of each replica" in page
    rows = list(csv.DictReader(io.StringIO((outcome.folder / "replicas.csv").read_text("utf-8-sig"))))
    assert [row["name"][:2] for row in rows] == ["'=", "r0", "r2"]
    assert sum(int(row["requests.ok"]) for row in rows) == outcome.summary.results[0].requests.ok
