"""A schedule's rows as requests that are ready to send."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from harness.load.openai_api import Payloads
from harness.load.plan import LoadPlan, Route, Share
from harness.load.prompts import Prompts
from harness.traffic.rows import Row, Texts


class Prepared(Struct, gc=False):
    request_id: str
    route: Route
    streamed: bool
    prompt_tokens: int | None
    output_tokens: int | None
    """Both over all its inputs."""
    payload: bytes


def prepare(plan: LoadPlan, laps: Iterable[Iterable[Row]], share: Share) -> Iterator[tuple[float, Prepared]]:
    """Each with its due time. A request's number is its place in the whole schedule, however that was split."""
    payloads = [Payloads(plan.endpoint, route, plan.inputs_per_request) for route in plan.routes]
    prompts = Prompts(plan.vocabulary, plan.trial_id)
    number = share.worker
    for lap, rows in enumerate(laps):
        for inputs in zip(*[iter(rows)] * plan.inputs_per_request, strict=True):
            due_s, _, output_tokens, _, length_class = inputs[0]
            route, api = plan.routes[length_class], payloads[length_class]
            # A chat template brings its own special tokens.
            special = 0 if route.api == "chat" else plan.vocabulary.special_tokens
            texts, prompt_tokens = [], 0
            for _, tokens, _, item, _ in inputs:
                texts.append(prompts.make(route.prompts, max(1, tokens - special), item, lap))
                prompt_tokens += tokens
            request_id = f"{plan.trial_id}-{number}"
            number += share.workers
            yield (
                due_s,
                Prepared(
                    request_id,
                    route,
                    api.streamed,
                    None if isinstance(route.prompts, Texts) and not route.prompts.counted else prompt_tokens,
                    None if route.api == "embeddings" else output_tokens * len(inputs),
                    api.build(request_id, texts, output_tokens),
                ),
            )
