"""The encoder's threads: one for the tower, and others that decode and cut pictures meanwhile."""

import asyncio
import math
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

_HUGE_PIXELS = 16_000_000  # larger pictures are decoded one at a time, which bounds the memory


class Workers:
    def __init__(self, model: VisionModel, dtype: torch.dtype, pulse: Pulse) -> None:
        self._pulse = pulse
        self._model = model
        self._dtype = dtype
        self._cores = CoreShare.join(torch.set_num_threads)
        self._tower_thread = ThreadPoolExecutor(1, "tower")
        self._picture_threads = ThreadPoolExecutor(usable_cores(), "pictures")
        self._huge_picture_thread = ThreadPoolExecutor(1, "huge-pictures")

    async def warm_up(self) -> None:
        """On the smallest picture, through one block."""
        tiles = [np.asarray(tile)[None] for tile in self._model.lay_out(1, 1, 1).cut(Image.new("RGB", (1, 1)))]
        embed = torch.inference_mode()(self._model.embed)
        await asyncio.wrap_future(self._tower_thread.submit(embed, tiles, lambda: None, 1))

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
        with self._cores.working(), metrics.BATCH.time():
            return await asyncio.wrap_future(self._tower_thread.submit(self._embed, tiles))

    @torch.inference_mode()
    def _embed(self, tiles: list[Tile]) -> list[bytes]:
        with self._pulse.working():
            self._between_layers()
            embeddings = self._model.embed(tiles, self._between_layers)
            return [rows.to("cpu", self._dtype).view(torch.uint8).numpy().tobytes() for rows in embeddings]

    def _between_layers(self) -> None:
        self._pulse.beat()
        self._cores.rebalance()
