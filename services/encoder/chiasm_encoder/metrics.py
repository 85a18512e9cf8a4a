"""The encoder's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import Histogram

from chiasm.telemetry.metrics import SECONDS, Readings
from chiasm.v1.encoder_pb2 import EncoderLoadResponse

BATCH = Histogram("chiasm_encoder_batch_seconds", "One pass of the vision tower.", buckets=SECONDS)
ENCODE = Histogram(
    "chiasm_encoder_encode_seconds", "A whole Encode call, with its turns in the queue.", buckets=SECONDS
)

_LOAD = {
    "queued_units": ("chiasm_encoder_units_queued", "Units that wait for the tower or are in it."),
    "encoded_units": ("chiasm_encoder_units_encoded_total", "Units that the tower computed."),
    "cached_units": ("chiasm_encoder_units_cached_total", "Units that the embedding cache supplied."),
    "cache_bytes": ("chiasm_encoder_cache_bytes", "The size of the embedding cache."),
    "media_workers": ("chiasm_encoder_media_workers", "Processes that are reading or decoding a file."),
}


def show_load(read: Callable[[], EncoderLoadResponse]) -> None:
    Readings(read, _LOAD)
