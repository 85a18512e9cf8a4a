"""Exports spans to a collector with OTLP over gRPC. The standard OTEL_ variables set sampling, headers and names."""

import os

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_EXPORT_SECONDS = 2  # also how long an unreachable collector delays an exit


class Exporter:
    def __init__(self, service: str, endpoint: str) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME", f"chiasm-{service}")
        self._provider = TracerProvider(resource=Resource.create({"service.name": name}), shutdown_on_exit=False)
        sender = OTLPSpanExporter(endpoint.replace("grpc://", "http://", 1), timeout=_EXPORT_SECONDS)
        self._provider.add_span_processor(BatchSpanProcessor(sender))
        self._tracer = self._provider.get_tracer("chiasm")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, name: str, parent: str, started_ns: int | None) -> tuple[trace.Span, str]:
        """Starts a span, and returns it with the traceparent for its children."""
        span = self._tracer.start_span(name, self._propagator.extract({"traceparent": parent}), start_time=started_ns)
        headers: dict[str, str] = {}
        self._propagator.inject(headers, trace.set_span_in_context(span))
        return span, headers.get("traceparent", "")

    def fail(self, span: trace.Span, reason: str) -> None:
        span.set_status(trace.StatusCode.ERROR, reason)

    def close(self) -> None:
        self._provider.shutdown()
