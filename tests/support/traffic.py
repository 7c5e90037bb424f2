"""Schedules and requests, made as a run makes them."""

import io
import json
import secrets

from harness.apis.endpoint import Endpoint
from harness.apis.route import Route
from harness.generator.jobs import LoadPlan, Share
from harness.generator.requests import Requests
from harness.settings import Plan
from harness.studies.workloads import ProfilePlan
from harness.traffic.catalog import SourceOptions, load_profiles
from harness.traffic.rows import Vocabulary, read_rows


def source(name, **options):
    [found] = load_profiles([str(name)], SourceOptions(**options)).values()
    return found


def load(tmp_path, content, name="trace.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return source(tmp_path / name, **options)


def workload(name, tokenizer=None, **fields):
    """Build a workload. `fields` are the fields of a `Plan`."""
    plan = Plan(profiles=(str(name),), **fields)
    options = SourceOptions(
        arrivals=plan.arrivals, burstiness=plan.burstiness, prompts=plan.prompts, is_paced=bool(plan.rate_rps)
    )
    [found] = load_profiles(plan.profiles, options, tokenizer).values()
    return ProfilePlan("", found, plan).known_workload()


def schedule(name, round_number=1, **fields):
    return workload(name, **fields).schedule(0, round_number)


def requests_of(name, api="completions", tokenizer=None, trial_id=None, **fields):
    made = workload(name, tokenizer, **fields)
    plan = LoadPlan(
        endpoint=Endpoint(origin="http://server"),
        trial_id=trial_id or secrets.token_hex(4),
        routes=[Route(each.name, "m", api, "/", each.prompts) for each in made.classes],
        vocabulary=tokenizer.vocabulary if tokenizer else Vocabulary(),
        timing=made.timing,
        timeout_s=1,
        inputs_per_request=made.inputs_per_request,
    )
    return [
        request
        for _, request in Requests(plan).scheduled([read_rows(io.BytesIO(made.schedule(0, 1).tobytes()))], Share())
    ]


def body(request):
    return json.loads(request.payload.partition(b"\r\n\r\n")[2])


def prompts_of(name, **fields):
    return [body(request)["prompt"] for request in requests_of(name, **fields)]
