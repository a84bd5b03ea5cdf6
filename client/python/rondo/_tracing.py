"""The caller's OpenTelemetry span, as a W3C traceparent. docs/tracing.md describes its use."""

import sys
from collections.abc import Iterable

_MOST_PARENTS = 64  # Of a stream's message, as rondo.proto says.


def traceparent() -> str | None:
    """Of this thread or task. A program that has not imported OpenTelemetry has none."""
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if current_span is None:
        return None
    span = current_span().get_span_context()
    if not span.is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags & 1:02x}"


def for_message(parents: Iterable[str]) -> list[str]:
    """Those that are sampled. Or else one that is not, so that the server begins no trace."""
    distinct = list(dict.fromkeys(parents))
    return [parent for parent in distinct if parent.endswith("1")][:_MOST_PARENTS] or distinct[:1]
