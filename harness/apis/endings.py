"""The finish reasons of all APIs. A reply that ends for a reason that is not known to be good was cut short."""

LIMIT_REASONS = frozenset({"length", "max_tokens", "max_output_tokens", "token_limit"})
"""The reply has the length that was asked for."""
WHOLE_REASONS = LIMIT_REASONS | {
    *("stop", "end_turn", "eos", "eos_token", "end_id", "endoftext", "complete", "completed", "finished"),
    *("stop_sequence", "stop_words", "tool_calls", "tool_call", "tool_use", "function_call"),
    *("model_length", "model_context_window_exceeded"),
}
UNEXPLAINED = "incomplete"
"""Some servers end a response with this status and no reason, also when it has only reached its length."""
CAUSES = {
    **dict.fromkeys(("error", "abort", "schema_enforcement_failed"), "error_in_reply"),
    **dict.fromkeys(("cancelled", "canceled"), "cancelled_by_server"),
    **dict.fromkeys(("content_filter", "refusal", "safety", "recitation"), "content_filter"),
    "timeout": "timeout",
    "insufficient_system_resource": "overload_in_reply",
}


def is_whole(reason: str) -> bool:
    return reason.lower() in WHOLE_REASONS


def is_at_limit(reason: str) -> bool:
    return reason.lower() in LIMIT_REASONS


def cause_of(reason: str) -> str:
    """The cause of failure to record for a reply that is not whole."""
    return CAUSES.get(reason.lower(), "cut_short")
