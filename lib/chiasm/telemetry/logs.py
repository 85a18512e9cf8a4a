"""Formats log lines as text or JSON. A line that is written while handling a request includes the request's ID."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

current_request = ContextVar("request_id", default="")

_PACKAGES = ("", "_cli", "_kernels", "_gateway", "_decoder", "_encoder", "_operator")


def set_up_logging(service: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(service) if log_format == "json" else _TextFormatter(service))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(log_format == "json")
    for package in _PACKAGES:
        logging.getLogger(f"chiasm{package}").setLevel(logging.INFO)


class _TextFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__(f"%(asctime)s {service:<9} %(message)s", "%H:%M:%S")

    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = current_request.get()
        return super().formatMessage(record) + (f" (request {request_id!r})" if request_id else "")


class _JsonFormatter(logging.Formatter):
    """Writes one JSON object for each record. The entries of `extra={"fields": {...}}` become keys."""

    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            "request_id": current_request.get(),
            "exception": self.formatException(record.exc_info) if record.exc_info else "",
        }
        return json.dumps({key: value for key, value in line.items() if value} | getattr(record, "fields", {}))
