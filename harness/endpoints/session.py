"""A session: a target while it is up. It finds the server's models, routes and metrics."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import psutil
from msgspec.structs import replace

from harness.apis import DEFAULT_API, api_class
from harness.apis.base import Api, ListedModel, Response, Server, error_in
from harness.apis.openai import RUNNING_COUNT_FIELDS
from harness.apis.route import InputChoice, Route, Tensor
from harness.apis.tensors import with_choices
from harness.endpoints.batch_log import BatchLogClient
from harness.endpoints.client import ControlClient
from harness.endpoints.extremes import extreme_requests
from harness.endpoints.metrics import Held, Metrics
from harness.endpoints.preflight import PROMPT_TOKENS, Preflight, counted_vocabulary
from harness.endpoints.readiness import UNAVAILABLE, NotReady, Waiting, is_not_ready, once_ready
from harness.endpoints.refusals import advice_on_access
from harness.endpoints.routers import has_several_servers, recognise_router, with_replica_header
from harness.endpoints.samples import read_samples, samples_for
from harness.endpoints.spec import Spec
from harness.endpoints.telemetry import Replica, Telemetry
from harness.endpoints.triton_traces import TritonTraces, check_tracing
from harness.errors import DefaultLengths, InputError, NoResponse, TargetError
from harness.generator.faults import message_of
from harness.generator.reply import Reply
from harness.processes import Child
from harness.servers.catalog import server_name_from
from harness.servers.routers import Router
from harness.settings import Plan
from harness.store.folder import TrialFolder
from harness.store.records import EarlyReply
from harness.traffic.audio import length_s_of, noise_wav, read_wav
from harness.traffic.rows import Bodies, RequestClass, Texts, Vocabulary
from harness.traffic.tenant import Tenant
from harness.traffic.workload import Workload
from harness.values import in_series

UNNAMED = "an unnamed model"
DEFAULT_AUDIO_S = 10
USUAL_REPLICAS = 3


class Routing(NamedTuple):
    routes: list[Route]
    """One route for each class of requests."""
    listed: list[ListedModel]

    @property
    def models_in_use(self) -> list[ListedModel]:
        by_id = {model.id: model for model in self.listed}
        return [by_id.get(name, ListedModel(name)) for name in dict.fromkeys(route.model for route in self.routes)]

    @property
    def audio_s(self) -> float | None:
        """The length of the recording in each request, for transcriptions."""
        wav = self.routes[0].recording
        return length_s_of(wav) if wav else None

    @property
    def model_names(self) -> str:
        """An alias on the reference server is shown with its model, so that it cannot hide a synthetic one."""
        return " + ".join(
            f"{model.id} ({model.root})" if model.kind and model.root != model.id else model.id
            for model in self.models_in_use
        )


class Session:
    def __init__(
        self,
        label: str,
        spec: Spec,
        process: Child | None = None,
        tenants: Sequence[Tenant] = (),
        replicas: Mapping[Replica, Child] | None = None,
    ) -> None:
        """`spec` has the server's real address. `process` and `replicas` are set if `bench` started them."""
        self._started = replicas or {}
        names = {urlsplit(each.origin).netloc: each.name for each in self._started}
        self.client = spec.client(replace(spec.endpoint(tenants), replica_names=names))
        listed = [Replica(urlsplit(each).netloc, each) for each in self.client.endpoint.origins]
        self._replicas = list(self._started) or listed
        self._telemetry = Telemetry(label, spec, self.client, self._replicas)
        self._others = [Session(_label_at(label, each), each, tenants=tenants) for each in spec.at_each_url[1:]]
        """Those of the target's other `urls`."""
        self.router: Router | None = None
        self.kv_tokens: int | None = None
        self.first_request_s: float | None = None
        """How long the first small request took, if it may be sent again."""
        self.idle_token_s = 0.0
        """Its time for each output token."""
        self._send_small_request: Callable[[], Reply] | None = None
        self._label = label
        self.spec = spec
        self._process = process
        self._location = spec.location
        self._preflight: Preflight | None = None
        self._miscounted_route: Route | None = None
        self._api = api_class(self._location.api)
        self._server = Server(label, self._location, self.client, spec.request, spec.inputs)

    def close(self) -> None:
        self.client.close()
        for each in self._others:
            each.close()

    @property
    def metrics(self) -> Metrics | None:
        return self._telemetry.metrics

    @property
    def occupancy_metrics(self) -> Metrics | None:
        return self._telemetry.occupancy_metrics

    @property
    def early_replies(self) -> Sequence[EarlyReply]:
        return self._preflight.early_replies if self._preflight else ()

    @property
    def ended_replicas(self) -> list[str]:
        return [replica.name for replica, guard in self._started.items() if guard.process.poll() is not None]

    @property
    def _each_replica(self) -> list["Session"]:
        """A request through each of these is likely to reach every replica. A router takes them in turn."""
        if self._others:
            return [self, *self._others]
        known = max(len(self._replicas), len(self.metrics.names) if self.metrics else 0)
        is_routed = self.router or self.client.endpoint.replica_header or self._telemetry.is_shared
        return [self] * (known or (USUAL_REPLICAS if is_routed else 1))

    @property
    def health_clients(self) -> list[ControlClient]:
        """The target is up if any of these gets an answer."""
        return [each.client for each in self._each_replica]

    @property
    def exit_code(self) -> int | None:
        """Set once a server that `bench` started has exited."""
        return self._process.process.poll() if self._process else None

    def memory_bytes(self, may_scrape: bool = True) -> float | None:
        """The resident memory of a server that `bench` started, or else what its metrics say of it."""
        if self._process:
            with suppress(psutil.Error):
                guards = [each for each in (self._process, *self._started.values()) if each.process.poll() is None]
                roots = [psutil.Process(each.process.pid) for each in guards]
                family = [each for root in roots for each in (root, *root.children(recursive=True))]
                return float(sum(each.memory_info().rss for each in family)) or None
        return self._telemetry.memory_bytes() if may_scrape else None

    def held_requests(self) -> Held | None:
        return self.occupancy_metrics.held_requests(self.client) if self.occupancy_metrics else None

    def time_small_request(self) -> float | None:
        """Send the session's first request again, to each replica. Return the longest time, or None if all failed."""
        times_s = [each._time_small_request() for each in self._each_replica]
        return max((each for each in times_s if each is not None), default=None)

    def _time_small_request(self) -> float | None:
        assert self._send_small_request
        began_s = monotonic()
        try:
            reply = self._send_small_request()
        except (InputError, NotReady):
            return None
        return None if reply.fault else monotonic() - began_s

    @property
    def health_path(self) -> str:
        return self._api.listing_path(self._location)

    def follow_batch_log(self, folder: TrialFolder, trial_id: str, plan: Plan) -> BatchLogClient:
        """Start copying the server's batch log into a trial's folder, from wherever the server has it."""
        if not plan.telemetry:
            return BatchLogClient({}, folder)
        if self.spec.triton_trace:
            return TritonTraces(self.client, Path(self.spec.triton_trace), folder, trial_id, plan.inputs_per_request)
        return BatchLogClient(self._telemetry.batch_logs, folder)

    def server_name(self, routing: Routing) -> str | None:
        owner = routing.models_in_use[0].owned_by
        return self.metrics.table.name if self.metrics else server_name_from(self._location.api, owner)

    @property
    def bypasses_proxy(self) -> bool:
        """Whether the environment names a proxy for this server, and `bench` connects directly all the same."""
        if self._process or self.spec.proxy:
            return False
        url, proxies = urlsplit(self._location.origin), getproxies_environment()
        return bool(proxies.get(url.scheme) or proxies.get("all")) and not proxy_bypass(url.netloc)

    def find_routes(self, classes: Sequence[RequestClass], plan: Plan) -> Routing:
        """Classes with the same model and API share one look-up, which may read megabytes of samples."""
        listing = self._any_listing()
        try:
            return self._routing(classes, plan, listing)
        except InputError:
            if is_not_ready(listing.status, listing.body.decode(errors="replace")):
                raise NotReady(self._label, self._answer_of(listing)) from None
            raise

    def _routing(self, classes: Sequence[RequestClass], plan: Plan, listing: Response) -> Routing:
        listed = self._api.list_models(self._server, listing)
        routes = []
        encoders = {model.id for model in listed if model.kind == "encoder"}
        route_to = cache(lambda model, name: self._route_to(model, name, plan))
        for each in classes:
            model = each.model or self._default_model(listed, listing)
            name = self._location.api or each.api or ("embeddings" if model in encoders else DEFAULT_API)
            tenant = each.tenant.name if each.tenant else None
            routes.append(replace(route_to(model, name), length_class=each.name, prompts=each.prompts, tenant=tenant))
        return Routing(routes, listed)

    def check_server(self, classes: Sequence[RequestClass], plan: Plan, waiting: Waiting) -> None:
        """Send one request for each model and tenant, and then find the metrics, which may not exist before that."""
        models = once_ready(self._label, partial(self._send_first_requests, classes, plan), plan.timeout_s, waiting)
        for other in self._others:
            sending = partial(other._send_first_requests, classes, plan)
            theirs = once_ready(other._label, sending, plan.timeout_s, waiting)
            if theirs != models:
                cause = f"{other._label} serves {in_series(theirs)}, and its first URL {in_series(models)}"
                raise InputError(f"{cause}: list replicas of one server, or name one model with --model")
        if not plan.telemetry:
            return
        if self.spec.triton_trace:
            check_tracing(self.client, Path(self.spec.triton_trace))
        paths = [self._api.statistics_path(self._location, model) for model in models]
        statistics_paths = [path for path in paths if path]
        hides_replicas = bool(self.router and self.router.hides_telemetry)
        self._telemetry.find(statistics_paths, hides_replicas or has_several_servers(self.client.endpoint))
        if self._telemetry.is_shared:
            cause = f"{self._label} answers for its telemetry with that of any one replica, so that is not used"
            flags = "--batch-log" if self.spec.metrics_urls else "--batch-log or --metrics-url"
            waiting.say(f"{cause}: give each replica's own with {flags}, repeated")
        self.kv_tokens = self.metrics.kv_tokens(self.client) if self.metrics else None

    def count_tokens(self, plan: Plan) -> Vocabulary | None:
        """If the first request showed that a word is not a token here, find out what it is."""
        route, self._miscounted_route = self._miscounted_route, None
        if not (self._preflight and route) or plan.max_requests:
            return None
        return counted_vocabulary(self._preflight, route)

    def try_extremes(self, workload: Workload, round_number: int, vocabulary: Vocabulary, plan: Plan) -> None:
        """Check that the server takes the workload's shortest and longest requests."""
        if self._preflight and not plan.max_requests:
            routes, _ = self.find_routes(workload.classes, plan)
            schedule = workload.schedule(plan.seed, round_number)
            for route, row in extreme_requests(routes, schedule, is_closed_loop=not workload.rate_rps):
                self._preflight.try_extreme(route, row, vocabulary, workload.media)

    def _send_first_requests(self, classes: Sequence[RequestClass], plan: Plan, attempt: int) -> list[str]:
        """Return the models in use. Raises `NotReady`."""
        routes, listed = self.find_routes(classes, plan)
        if plan.judges_default_lengths and any(self._generates(route, plan) for route in routes):
            cause = f"{self._label} generates text, and the default lengths are far shorter than real traffic's"
            raise DefaultLengths(f"{cause}, so a verdict on them would mislead")
        owner = Routing(routes, listed).models_in_use[0].owned_by
        counts_as = owner if isinstance(owner, str) and owner in RUNNING_COUNT_FIELDS else None
        self._preflight = Preflight(self._label, replace(self.client.endpoint, counts_as=counts_as), plan, attempt)
        for route in {(route.model, route.tenant): route for route in routes}.values():
            self._send_small_request = partial(self._preflight.send_first, route, listed)
            began_s = monotonic()
            reply = self._send_small_request()
            self.first_request_s = None if plan.max_requests else monotonic() - began_s
            self.idle_token_s = _token_s(reply, monotonic() - began_s, self._preflight.accepted_output_tokens)
            counted = reply.reported.prompt_tokens
            is_miscounted = counted and counted != PROMPT_TOKENS * plan.inputs_per_request
            if is_miscounted and not isinstance(route.prompts, Texts | Bodies):
                self._miscounted_route = self._miscounted_route or route
        self._preflight.try_one_token(routes[0])
        self.client.endpoint = self._preflight.endpoint
        if reply.status and not reply.fault:
            self.router = recognise_router(reply.headers, self.client)
            self.client.endpoint = with_replica_header(self._label, self.client.endpoint, reply.headers)
        return list(dict.fromkeys(route.model for route in routes))

    def _generates(self, route: Route, plan: Plan) -> bool:
        return api_class(route.api)(self.client.endpoint, route, plan.inputs_per_request).generates

    def _route_to(self, model: str, name: str, plan: Plan) -> Route:
        name = api_class(name).dialect(self._server) or name
        api = api_class(name)
        if plan.inputs_per_request > 1:
            api.check_several_inputs(name, self._label, self.spec.request)
        path = api.request_path(self._server, model)
        route = Route("", model, name, path, template=self.spec.request, version=self._location.version)
        if not api.takes_recording:
            return replace(route, tensors=self._tensors(api, model, plan.inputs_per_request))
        wav = read_wav(Path(self.spec.samples)) if self.spec.samples else noise_wav(plan.audio_s or DEFAULT_AUDIO_S)
        return replace(route, recording=wav)

    def _tensors(self, api: type[Api], model: str, inputs: int) -> list[Tensor]:
        if not self.spec.samples:
            return with_choices(api.input_tensors(self._server, model), self.spec.inputs, model, inputs, {})
        path = Path(self.spec.samples)
        columns = read_samples(path)
        # An optional input is sent only if it is named.
        named = dict.fromkeys(columns, InputChoice()) | self.spec.inputs
        found = api.input_tensors(self._server._replace(input_choices=named), model)
        if not found:
            raise InputError(
                f"--samples is for tensors and transcriptions, and {self._label} takes text: see --prompts"
            )
        return with_choices(found, self.spec.inputs, model, inputs, samples_for(found, columns, path))

    def _any_listing(self) -> Response:
        """Once the target has been checked, one replica that is down must not end the run."""
        *earlier, last = self._each_replica if self._preflight else [self]
        for each in earlier:
            with suppress(TargetError):
                listing = each._listing()
                if listing.status not in UNAVAILABLE:
                    return listing
        return last._listing()

    def _listing(self) -> Response:
        """If the server lists its models only for those who have a key, and only tenants have one, a tenant asks."""
        endpoint = self.client.endpoint
        with_key = next((name for name, own in endpoint.tenants.items() if own.keys), None)
        try:
            listing = self.client.request(self.health_path)
            if listing.status not in (401, 403) or endpoint.keys or not with_key:
                return listing
            with closing(self.spec.client(endpoint.of_tenant(with_key))) as client:
                return client.request(self.health_path)
        except NoResponse as error:
            raise TargetError(
                f"{self._label} does not answer: {error}; {self._advice_on_silence(str(error))}"
            ) from None

    def _advice_on_silence(self, error: str) -> str:
        endpoint = self.client.endpoint
        if "CERTIFICATE_VERIFY_FAILED" in error:
            return "if its certificate is from your own authority, give that with --ca-file"
        if endpoint.proxy:
            return "check the URL, the proxy and its login, and that both are up"
        advice = "check the URL, and that it is up"
        if endpoint.uses_tls and not endpoint.client_cert and "refused" not in error:
            advice += "; if it wants a client certificate, give --client-cert"
        if self.bypasses_proxy:
            advice += "; bench bypasses the proxy in your environment, unless you give it with --proxy"
        return advice

    def _answer_of(self, response: Response) -> str:
        message = self.client.endpoint.excerpt(message_of(error_in(response.body))).strip()
        return f"{response.status} ({message or 'no message'})"

    def _default_model(self, listed: Sequence[ListedModel], listing: Response) -> str:
        if self._location.model:
            return self._location.model
        if len(listed) == 1 and listed[0].id:
            return listed[0].id
        if not self._api.needs_model_name(self.spec.request):
            return UNNAMED
        if advice := advice_on_access(f"http_{listing.status}", self.client.endpoint):
            raise InputError(f"{self._label} answered {self._answer_of(listing)}: {advice}")
        names = ", ".join(model.id for model in listed[:20]) or "no model"
        hint = "" if listed or self._location.api else ", and if it is not OpenAI-compatible, its --api"
        raise InputError(f"{self._label} lists {names}: name one with --model{hint}")


def _label_at(label: str, spec: Spec) -> str:
    return f"{label} at {urlsplit(spec.url).netloc}"


def _token_s(reply: Reply, took_s: float, asked_tokens: int) -> float:
    """A stream shows it apart from the time to its first token, in which a server may have loaded its model."""
    times_s = reply.output_times_s
    tokens = reply.reported.output_tokens or asked_tokens
    if len(times_s) > 1 and tokens > 1:
        return (times_s[-1] - times_s[0]) / (tokens - 1)
    return took_s / tokens
