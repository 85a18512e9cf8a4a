"""Puts an encoder together."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.fingerprint import Fingerprints
from chiasm.net import features
from chiasm.net.grpc_server import serving
from chiasm.settings import EncoderSettings
from chiasm.system.resources import MIB
from chiasm.system.watchdog import Watchdog
from chiasm.v1.encoder_pb2 import EncoderDescribeResponse
from chiasm.v1.encoder_pb2_grpc import add_EncoderServicer_to_server
from chiasm_encoder import metrics
from chiasm_encoder.cache import ByteCache
from chiasm_encoder.families import load_vision_model
from chiasm_encoder.media.pool import MediaPool
from chiasm_encoder.service import EncoderService
from chiasm_encoder.sources import Sources
from chiasm_encoder.tile_queue import TileQueue
from chiasm_encoder.tower import Tower
from chiasm_kernels.select import prepare_kernels

log = logging.getLogger(__name__)


@asynccontextmanager
async def running(settings: EncoderSettings) -> AsyncIterator[None]:
    checkpoint = Checkpoint.open(settings.model, settings.revision, settings.load_format, vision_only=True)
    kernels = prepare_kernels(checkpoint, settings, language=False)
    log.info("Loading the vision tower at %s on %s", kernels.dtype_name, kernels.device)
    model = load_vision_model(checkpoint, kernels)
    watchdog = Watchdog(settings.stuck_timeout)
    tower, pool = Tower(model, kernels, watchdog), MediaPool(settings)
    log.info("Warming the kernels")
    await asyncio.gather(tower.warm_up(settings.max_batch_mib * MIB), pool.image_server.connect())

    # One tile already fills a CPU, where a larger batch would only delay the first.
    on_cpu = kernels.device.type == "cpu"
    max_batch = settings.max_batch_tiles or (4 if on_cpu else 16)
    cache = ByteCache(settings.embedding_cache_mib * MIB)
    max_pixels = settings.max_batch_mib * MIB / model.pixel_bytes
    queue = TileQueue(tower.embed, cache, 1 if on_cpu else max_batch, max_batch, max_pixels)
    fingerprints = Fingerprints(checkpoint, settings)
    description = EncoderDescribeResponse(
        model=settings.model,
        fingerprint=fingerprints.current,
        hidden_size=model.hidden_size,
        dtype=kernels.dtype_name,
        device=str(kernels.device),
        features=features.ENCODER.names,
    )
    kinds = checkpoint.family.vision.placeholders if checkpoint.family.vision else {}
    service = EncoderService(settings, description, fingerprints, Sources(model, pool, settings), kinds, pool, queue)
    register = partial(add_EncoderServicer_to_server, service)
    metrics.show_load(service.load)
    lanes = [asyncio.create_task(queue.run()) for _ in range(1 if on_cpu else 2)]  # a second waits on the GPU
    try:
        async with serving("chiasm.v1.Encoder", register, settings, watchdog):
            yield
    finally:
        for lane in lanes:
            lane.cancel()
        pool.close()
