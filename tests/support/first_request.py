"""The first request of a session, which is built and parsed in the same way as the timed ones."""

from contextlib import closing

from harness.endpoints.parse import parse_targets
from harness.endpoints.preflight import Preflight
from harness.endpoints.session import Session
from harness.settings import Plan
from harness.traffic.rows import RequestClass
from tests.support.mock_server import mock_server


def first_reply(text, prompts=None, **flags):
    [target] = parse_targets([text], plan := Plan.of(**flags))
    target.check([], plan)
    with closing(Session(target.label, target.spec)) as session:
        [route], listed = session.find_routes([RequestClass("", prompts=prompts)], plan)
        return Preflight(target.label, session.client.endpoint, plan).send_first(route, listed)


def first_exchange(routes, text="{}", **flags):
    """Return what a mock server saw, and the reply."""
    with mock_server(routes) as (url, seen):
        reply = first_reply(text.format(url), **flags)
    [sent] = (each for each in seen if "x-request-id" in each.headers)
    return sent, reply
