"""A symptom is what a finding's rule observed: a sentence, and the figures behind it."""

from typing import NamedTuple


class Symptom(NamedTuple):
    sentence: str
    evidence: dict[str, float | None]
    part: str | None = None
    """The part of the latency that the advice should address, if the rule's code does not say that."""
    wait: str | None = None
    """A large wait beside the computing. Smaller batches would lengthen it, so the advice addresses it instead."""
    advice: str | None = None
    """Advice that rests on the rule's own figures, and so takes the place of the usual one for its code."""
    replica: str | None = None
    """The replica that is at fault."""
    tenant: str | None = None
    """The tenant that is harmed."""


def ms(value_ms: float) -> str:
    return f"{value_ms:,.0f} ms" if value_ms >= 9.95 else f"{value_ms:.1f} ms"
