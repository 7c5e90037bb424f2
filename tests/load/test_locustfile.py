"""The same traffic under Locust's own command."""

import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pandas as pd
import pytest
from pytest import approx

import profiles
from tests.support.commands import eventually, free_port, truth

pytestmark = pytest.mark.load
LOCUST = [str(Path(sys.executable).with_name("locust"))]
OURS = [*LOCUST, "-f", str(Path(profiles.__file__).with_name("locustfile.py"))]
# It stops after a count of requests, since Locust's --run-time would include the time that it takes to start.
USERS_OWN = """
import gevent
from harness.load.profile_user import ProfileUser

class Mine(ProfileUser):
    profile = "steady"
    rate_rps = 30
    model = "mine"

    def _plan(self):
        print("planning")
        return super()._plan()

    def _report(self, record):
        super()._report(record)
        if self.environment.stats.num_requests == 300:
            gevent.spawn(self.environment.runner.quit)
"""


def test_a_users_own_locustfile_is_an_open_loop_with_ttft(truth_server, tmp_path):
    (tmp_path / "locustfile.py").write_text(USERS_OWN)
    url = truth_server("--ttft-ms=400", "--itl-ms=20", "--quirk=overload")
    command = [*LOCUST, *f"--headless -u 2 -r 2 -H {url} --csv stats".split()]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | {"BATCHLENS_HEADER_X_KEY": "k"}, capture_output=True, timeout=60
    )
    assert done.stdout.count(b"planning") == 1
    seen, stats = truth(url), pd.read_csv(tmp_path / "stats_stats.csv").set_index("Type")
    assert len(seen["arrivals_s"]) / (seen["arrivals_s"][-1] - seen["arrivals_s"][0]) == approx(60, rel=0.25)
    assert seen["peak_in_flight"] > 15
    assert seen["bodies"][0]["model"] == "mine"
    assert seen["headers"]["x-key"] == "k"
    assert stats["Median Response Time"][["TTFT", "POST"]].tolist() == approx([400, 700], rel=0.1)
    assert stats["Failure Count"]["POST"] / stats["Request Count"]["POST"] == approx(0.3, abs=0.12)


def test_the_web_ui_starts_and_stops_it(truth_server, tmp_path):
    url, port = truth_server(), free_port()
    with (
        subprocess.Popen([*OURS, "--web-host", "127.0.0.1", "--web-port", str(port)], cwd=tmp_path) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", transport=httpx.HTTPTransport(retries=6)) as ui,
    ):
        try:
            assert "bench_profile" in ui.get("/").text
            ui.post(
                "/swarm",
                data={"user_count": 1, "spawn_rate": 1, "host": url, "bench_profile": "steady", "bench_rate": 50},
            )
            eventually(lambda: any(row["num_requests"] > 20 for row in ui.get("/stats/requests").json()["stats"]))
            ui.post("/stop").raise_for_status()
            eventually(lambda: not truth(url)["in_flight"])
            sent = len(truth(url)["bodies"])
            time.sleep(0.5)
            assert [body["max_tokens"] for body in truth(url)["bodies"]] == [16] * sent
        finally:
            process.kill()


def test_a_wrong_profile_stops_locust_with_the_reason(truth_server, tmp_path):
    command = [*OURS, *f"--headless -u 1 -t 30 -H {truth_server()} --bench-profile stedy".split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=25)
    assert done.returncode == 2
    assert "did you mean 'steady'" in done.stderr
