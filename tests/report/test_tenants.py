"""The tables by tenant, in every output."""

import csv
import io

import pytest

from tests.support.reports import stored
from tests.support.tenant_mixes import CHAT_RULE, mixed, two_tenants


def rows_of(path):
    return list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))


@pytest.mark.slow
def test_every_output_has_the_tenants_and_names_the_noisy_one(tmp_path):
    made = mixed(tmp_path, bulk_rps=0.8, duration_s=60)
    outcome = stored(tmp_path / "out", [made], command="run", slos=[CHAT_RULE])
    share = f"{outcome.summary.findings[0].evidence['prefill_fraction']:.0%}"
    for text in (
        outcome.verbose_text,
        *((outcome.folder / name).read_text() for name in ("summary.md", "report.html")),
    ):
        assert "p, by tenant" in text
        assert f"prefills cause {share} of chat" in " ".join(text.split())
    [charge] = [
        row
        for row in rows_of(outcome.folder / "slowed_by.csv")
        if (row["victim"], row["metric"], row["tenant"]) == ("chat", "ttft", "bulk")
    ]
    assert f"{float(charge['prefill_fraction']):.0%}" == share
    assert [row["missed"] for row in rows_of(outcome.folder / "groups.csv")] == ["", CHAT_RULE]


@pytest.mark.slow
def test_no_output_calls_a_meant_refusal_a_failure(tmp_path):
    outcome = stored(tmp_path, [two_tenants(throttled=True)], command="run")
    for text in (outcome.verbose_text, *((outcome.folder / name).read_text() for name in ("report.md", "report.html"))):
        text = " ".join(text.split())
        assert "bulk was throttled as intended, in 100 of 200 requests" in text
        assert ("0 of 300 requests failed" in text, "100 of 300" in text, "failed with" in text) == (True, False, False)
