"""The encoder's threads: one for the tower, and others that decode and cut pictures meanwhile."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import torch

from chiasm.cores import CoreShare
from chiasm.machine import return_freed_memory, usable_cores
from chiasm_encoder import pictures
from chiasm_encoder.families import Layout, Tile, VisionModel

_HUGE_PIXELS = 16_000_000  # larger pictures are decoded one at a time, which bounds the memory


class Workers:
    def __init__(self, model: VisionModel, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        self._cores = CoreShare.join(torch.set_num_threads)
        self._tower_thread = ThreadPoolExecutor(1, "tower")
        self._picture_threads = ThreadPoolExecutor(usable_cores(), "pictures")
        self._huge_picture_thread = ThreadPoolExecutor(1, "huge-pictures")

    async def warm_up(self) -> None:
        await asyncio.wrap_future(self._tower_thread.submit(torch.inference_mode()(self._model.warm_up)))

    async def cut(self, data: bytes, size: tuple[int, int], layout: Layout) -> list[Tile]:
        is_huge = size[0] * size[1] > _HUGE_PIXELS

        def work() -> list[Tile]:
            tiles = layout.cut(pictures.decode(data))
            if is_huge:
                return_freed_memory()
            return tiles

        with self._cores.working():
            return await asyncio.wrap_future(
                (self._huge_picture_thread if is_huge else self._picture_threads).submit(work)
            )

    async def embed(self, tiles: list[Tile]) -> list[bytes]:
        with self._cores.working():
            return await asyncio.wrap_future(self._tower_thread.submit(self._embed, tiles))

    @torch.inference_mode()
    def _embed(self, tiles: list[Tile]) -> list[bytes]:
        self._cores.rebalance()
        embeddings = self._model.embed(tiles, self._cores.rebalance)
        return [rows.to("cpu", self._dtype).view(torch.uint8).numpy().tobytes() for rows in embeddings]
