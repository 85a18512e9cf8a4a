"""The encoder's threads: one for the tower, and others that decode and cut pictures meanwhile."""

import asyncio
import logging
import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from PIL import Image

from chiasm.cores import CoreShare
from chiasm.machine import return_freed_memory, usable_cores
from chiasm.pulse import Pulse
from chiasm_encoder import metrics
from chiasm_encoder.families import Tile, VisionModel
from chiasm_encoder.sources import Source
from chiasm_kernels.plain import Kernels
from chiasm_kernels.transfers import Download, require_working

log = logging.getLogger(__name__)

_HUGE_PIXELS = 16_000_000  # larger pictures are decoded one at a time, which bounds the memory


class Workers:
    def __init__(self, model: VisionModel, kernels: Kernels, pulse: Pulse) -> None:
        self._pulse = pulse
        self._model = model
        self._kernels = kernels
        self._cores = CoreShare.join(torch.set_num_threads)
        self._tower_thread = ThreadPoolExecutor(1, "tower")
        self._picture_threads = ThreadPoolExecutor(usable_cores(), "pictures")
        self._huge_picture_thread = ThreadPoolExecutor(1, "huge-pictures")

    async def warm_up(self, working_bytes: int) -> None:
        """On the smallest picture, through one block."""
        tiles = [np.asarray(tile)[None] for tile in self._model.lay_out(1, 1, 1).cut(Image.new("RGB", (1, 1)))]
        embed = torch.inference_mode()(self._model.embed)
        await asyncio.wrap_future(self._tower_thread.submit(embed, tiles, lambda: None, 1))
        if self._kernels.device.type == "cuda":  # torch keeps what is freed, so a decoder beside it cannot take this
            torch.empty(working_bytes, dtype=torch.uint8, device=self._kernels.device)

    async def cut(self, source: Source, unit: int) -> Tile:
        is_huge = math.prod(source.size) > _HUGE_PIXELS

        def work() -> Tile:
            with self._pulse.working():
                tile = source.cut(unit)
            if is_huge:
                return_freed_memory()
            return tile

        threads = self._huge_picture_thread if is_huge else self._picture_threads
        with self._cores.working():
            return await asyncio.wrap_future(threads.submit(work))

    async def embed(self, tiles: list[Tile]) -> list[bytes]:
        """A GPU's results are awaited on another thread, so the tower's can queue the next batch meanwhile."""
        with self._cores.working(), metrics.BATCH.time():
            try:
                download = await asyncio.wrap_future(self._tower_thread.submit(self._launch, tiles))
                return await asyncio.to_thread(self._collect, download)
            except Exception:
                await asyncio.to_thread(self._exit_if_broken)
                raise

    @torch.inference_mode()
    def _launch(self, tiles: list[Tile]) -> Download:
        with self._pulse.working():
            self._between_layers()
            return Download([rows.to(self._kernels.dtype) for rows in self._model.embed(tiles, self._between_layers)])

    def _collect(self, download: Download) -> list[bytes]:
        with self._pulse.working():
            return [rows.view(torch.uint8).numpy().tobytes() for rows in download.wait()]

    def _exit_if_broken(self) -> None:
        try:
            require_working(self._kernels.device)
        except Exception:
            log.critical("The GPU has failed", exc_info=True)
            os._exit(1)

    def _between_layers(self) -> None:
        self._pulse.beat()
        self._cores.rebalance()
