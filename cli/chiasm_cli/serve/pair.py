"""`chiasm pair`: a decoder and its encoder, as two processes on one device."""

import signal
import tempfile

from chiasm.models.checkpoint import Checkpoint
from chiasm.settings import DecoderSettings, EncoderSettings, PairSettings
from chiasm.system.resources import join_address, reachable_host
from chiasm_cli.serve.replica import Replica, derive, next_metrics_port, run_until_stopped


async def run(settings: PairSettings) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a download blocks the event loop
    checkpoint = Checkpoint.open(settings.model, settings.revision, settings.load_format)
    files = {"model": str(checkpoint.folder), "revision": None}
    ports = {"port": settings.encoder_port, "metrics_port": next_metrics_port(settings, 1)}
    encoder = derive(settings, EncoderSettings, shutdown_delay=0, **ports, **files)
    decoder = derive(
        settings,
        DecoderSettings,
        served_model_name=settings.served_model_name or [settings.model],
        encoder_address=[join_address(reachable_host(settings.host), settings.encoder_port)],
        **files,
    )
    with tempfile.TemporaryFile() as seats:
        seats.truncate(2)
        encoders = [Replica("encoder", "encoder", encoder, (seats.fileno(), 0))]
        decoders = [Replica("decoder", "decoder", decoder, (seats.fileno(), 1))]
        # The tower loads first, so that the KV cache is sized from the memory that it leaves.
        await run_until_stopped(
            [encoders if settings.media_limits(checkpoint.family) else [], decoders], one_by_one=True
        )
