"""Creates OpenTelemetry spans. Without an endpoint they do nothing, and the SDK is never imported.

The parent is always passed explicitly, as a W3C traceparent, because OpenTelemetry's implicit context does not survive
asynchronous generators.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chiasm.telemetry.otlp import Exporter

_exporter: "Exporter | None" = None


@contextmanager
def exporting(service: str, endpoint: str | None) -> Iterator[None]:
    """Exports spans to `endpoint` while the block runs, and flushes them at its end."""
    global _exporter
    if endpoint:
        from chiasm.telemetry.otlp import Exporter

        _exporter = Exporter(service, endpoint)
    try:
        yield
    finally:
        if _exporter:
            _exporter.close()


class Span:
    """A trace span that ends with its `with` block.

    It records only an error's class, since the message may quote the request.
    """

    def __init__(self, name: str, parent: str, started_ns: int | None = None) -> None:
        self._span, self.traceparent = None, ""
        if _exporter:
            self._span, self.traceparent = _exporter.start(name, parent, started_ns)

    def __enter__(self) -> "Span":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if _exporter and self._span and isinstance(error, Exception):
            _exporter.fail(self._span, type(error).__name__)
        self.end()

    def set_attributes(self, attributes: dict[str, str | int]) -> "Span":
        """Sets attributes on the span."""
        if self._span:
            self._span.set_attributes(attributes)
        return self

    def end(self, ended_ns: int | None = None) -> None:
        if self._span:
            self._span.end(ended_ns)
