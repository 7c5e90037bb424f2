"""The settings to try: `--vary key=a,b,c`, or the default space of a mode or a known server."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence

from harness.endpoints.batching_flags import batching_flags, continuous
from harness.endpoints.parse import parse_targets, split_label
from harness.endpoints.spec import Spec
from harness.endpoints.target import Target
from harness.errors import InputError
from harness.plan.workloads import ProfilePlan
from harness.settings import Plan
from harness.simulator.arrivals import arrivals_of
from harness.traffic.sessions import context_tokens
from targets.settings import Deployment, parse_keys, path_from, read_toml

Space = dict[str, list[str]]

_SIZES = "1 2 3 4 6 8 12 16 24 32 48 64 96 128"
BATCH_LIMITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
TOKEN_BUDGETS = (64, 128, 256, 512, 2048, 8192)
"""These two are the default space of an external server."""
SAMPLED_SESSIONS = 256
SPARE_CONTEXT_TOKENS = 32
"""A chat template may add this many to a prompt."""
DEFAULT_SPACES = {
    "none": {},
    "static": {"batch_size": _SIZES, "flush_after_ms": "5 20 100 10000"},
    "dynamic": {"max_batch_size": _SIZES, "max_wait_ms": "0 0.5 1 2 3 4 5 7 10 15 20 30 50 75 100"},
    "bucketed": {
        "max_batch_size": "2 4 8 16 32 64",
        "max_wait_ms": "0 2 5 10 20 50",
        "buckets": "64 64+256+1024 16+32+64+128+256+512+1024",
    },
    "adaptive": {"max_batch_size": "4 8 16 32 64 128", "target_latency_ms": "10 20 50 100 200 500 1000 2000"},
    "continuous": {
        "max_num_seqs": "2 4 8 16 32 64 128",
        "max_num_batched_tokens": "64 128 256 512 2048 8192",
        "chunked_prefill": "true false",
    },
}


def varied(texts: Sequence[str], plan: Plan, most: int) -> list[str]:
    """Expand the targets into every valid combination of the varied keys that they have.

    Without `--vary`, each target gets the default space of its mode.
    """
    space = _parse(plan.vary)
    spaces = [_own_space(text, space, plan) if space else _default_space(text, plan) for text in texts]
    for key in space.keys() - {key for own in spaces for key in own}:
        refusal = _refusal(_with_keys(texts[0], {key: space[key][0]}), plan)
        raise refusal or InputError(f"--vary {key}: no target has it")
    count = sum(math.prod(map(len, own.values())) for own in spaces)
    if count > most:
        raise InputError(f"that makes {count:,} settings, over the limit of {most:,}: give --vary fewer values")
    found = []
    for text, own in zip(texts, spaces, strict=True):
        combinations = [dict(zip(own, values, strict=True)) for values in itertools.product(*own.values())]
        refusals = [_refusal(_with_keys(text, keys), plan) for keys in combinations]
        if space:
            _require_usable_values(own, combinations, refusals)
        found += [_with_keys(text, keys) for keys, refusal in zip(combinations, refusals, strict=True) if not refusal]
    return list(dict.fromkeys(found))


def _require_usable_values(
    space: Space, combinations: Sequence[Mapping[str, str]], refusals: Sequence[InputError | None]
) -> None:
    """Some combinations of keys are invalid, but a value that works in no combination is a mistake."""
    for key, values in space.items():
        for value in values:
            own = [refusal for keys, refusal in zip(combinations, refusals, strict=True) if keys[key] == value]
            if all(own):
                raise InputError(f"--vary {key}={value}: {own[0]}")


def _parse(vary: Sequence[str]) -> Space:
    space: Space = {}
    for text in vary:
        key, _, listed = (part.strip() for part in text.partition("="))
        values = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
        if not key or not values or "=" in listed:
            raise InputError(f"--vary {text!r} needs one key and its values: write it like max_wait_ms=0,2,5,10")
        if key in space:
            raise InputError(f"--vary has {key} twice: list its values once")
        space[key] = values
    return space


def _own_space(text: str, space: Space, plan: Plan) -> Space:
    def has(key: str) -> bool:
        return not str(_refusal(_with_keys(text, {key: space[key][0]}), plan)).startswith("unknown key")

    return {key: values for key, values in space.items() if has(key)}


def _default_space(text: str, plan: Plan) -> Space:
    name = _split(text)[0]
    if name in DEFAULT_SPACES:
        return {key: values.split() for key, values in DEFAULT_SPACES[name].items()}
    if not batching_flags(parse_targets([text], plan)[0].spec):
        raise InputError(f"{name} has no default space: give --vary, like --vary max_wait_ms=0,2,5,10")
    spec = read_toml(path_from(name), Spec)
    flags = batching_flags(spec)
    by_word = {flags.batch_limit: BATCH_LIMITS, flags.token_budget: TOKEN_BUDGETS} if flags else {}
    space = {key: list(map(str, by_word[f"{{{key}}}"])) for key in spec.settings if f"{{{key}}}" in by_word}
    if not space:
        raise InputError(f"the command in {name} has fixed batching flags: give them placeholders from [settings]")
    return space


def for_a_url() -> dict[str, Deployment]:
    """The largest come first, so that a limit that is never reached is shown as the largest."""
    pairs = itertools.product(BATCH_LIMITS[::-1], TOKEN_BUDGETS[::-1])
    return {
        f"batch limit {limit}, token budget {budget}": continuous(limit, budget)
        for limit, budget in pairs
        if limit <= budget
    }


def longest_request_tokens(profiles: Iterable[ProfilePlan], seed: int) -> int:
    """Of the later turns of sessions, only a sample is looked at."""
    longest_tokens = 0
    for workload in (each.saturating(1, 1) for each in profiles):
        schedule = workload.schedule(seed, 0)
        longest_tokens = max(longest_tokens, int((schedule["prompt_tokens"] + schedule["output_tokens"]).max()))
        for arrival in arrivals_of(workload, schedule[:SAMPLED_SESSIONS], seed):
            for turn, tokens in zip(arrival.turns, context_tokens(arrival.turns), strict=True):
                longest_tokens = max(longest_tokens, tokens + turn.output_tokens)
    return longest_tokens


def why_unfit(target: Target, longest_tokens: int) -> str | None:
    """Why a known server would refuse this setting, or refuse requests under it."""
    if target.spec.simulate_as:
        return None
    flags = batching_flags(target.spec)
    if not flags:
        return None
    limit = target.deployment.new_policy().max_batch_size
    if flags.token_budget.isdecimal() and int(flags.token_budget) < limit:
        return f"{target.label} has a token budget below its batch limit: raise the budget"
    context_tokens = int(flags.divided_context) if flags.divided_context.isdecimal() else 0
    needed_tokens = limit * (longest_tokens + SPARE_CONTEXT_TOKENS)
    if 0 < context_tokens < needed_tokens:
        cause = f"{target.label} divides {context_tokens:,} tokens of context among {limit} slots"
        return f"{cause}, and a request has up to {longest_tokens:,}: give it {needed_tokens}, or fewer slots"
    return None


def _split(text: str) -> tuple[str, dict[str, str]]:
    found = re.fullmatch(r"(?s)([^:]*\.py:\w+|[^:]*):?(.*)", split_label(text)[1])
    assert found
    if found[2].startswith("//"):
        raise InputError(
            f"a URL has no settings to vary: put {found[0]} in a target file, with a command that starts it"
        )
    return found[1], parse_keys(found[2])


def _with_keys(text: str, keys: Mapping[str, str]) -> str:
    name, own = _split(text)
    listed = ",".join(f"{key}={value}" for key, value in (own | dict(keys)).items())
    return ":".join(filter(None, [name, listed]))


def _refusal(text: str, plan: Plan) -> InputError | None:
    try:
        parse_targets([text], plan)
    except InputError as error:
        return error
    return None
