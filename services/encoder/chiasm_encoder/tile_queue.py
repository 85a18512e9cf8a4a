"""Decides what the tower encodes next. Work that several calls want is done once; unwanted work is dropped."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field

from chiasm_encoder.cache import ByteCache
from chiasm_encoder.families import Tile


@dataclass
class _Unit:
    outcome: asyncio.Future[bytes | Exception] = field(default_factory=asyncio.Future)
    waiters: int = 0


@dataclass
class _Image:
    tiles: asyncio.Future[list[Tile]]
    units: dict[int, _Unit] = field(default_factory=dict)  # wanted and not yet done, in the order asked


class TileQueue:
    """Images take turns, so a small one never waits for all of a large one.

    A batch has a tile from each waiting image, up to `max_batch`; it takes more from each to reach `min_batch`.
    """

    def __init__(
        self, embed: Callable[[list[Tile]], Awaitable[list[bytes]]], cache: ByteCache, min_batch: int, max_batch: int
    ) -> None:
        self.cache = cache
        self.encoded_units = self.cached_units = self.batches = 0
        self._embed = embed
        self._min_batch = min_batch
        self._max_batch = max_batch
        self._images: dict[Hashable, _Image] = {}  # in order of turn
        self._changed = asyncio.Event()

    @property
    def queued_units(self) -> int:
        return sum(len(image.units) for image in self._images.values())

    async def encode(
        self, key: Hashable, numbers: Sequence[int], prepare: Callable[[], Awaitable[list[Tile]]]
    ) -> AsyncGenerator[tuple[int, bytes], None]:
        """Yield the units in order. `key` names the file and its options; `prepare` cuts it into tiles."""
        cached = {number: rows for number in numbers if (rows := self.cache.get((key, number))) is not None}
        self.cached_units += len(cached)
        wanted = {number: self._want(key, number, prepare) for number in numbers if number not in cached}
        try:
            for number in numbers:
                outcome = cached[number] if number in cached else await asyncio.shield(wanted[number].outcome)
                if isinstance(outcome, Exception):
                    raise outcome
                yield number, outcome
        finally:
            for number, unit in wanted.items():
                unit.waiters -= 1
                if not unit.waiters and not unit.outcome.done():
                    self._forget(key, number)

    async def run(self) -> None:
        while True:
            self._changed.clear()
            if not (batch := self._next_batch()):
                await self._changed.wait()
                continue
            outcomes: Sequence[bytes | Exception]
            try:
                outcomes = await self._embed([self._images[key].tiles.result()[number] for key, number in batch])
                self.encoded_units += len(batch)
                self.batches += 1
            except Exception as error:
                outcomes = [error] * len(batch)
            for index, (key, number) in enumerate(batch):
                self._finish(key, number, outcomes[index])

    def _want(self, key: Hashable, number: int, prepare: Callable[[], Awaitable[list[Tile]]]) -> _Unit:
        if key not in self._images:
            self._images[key] = image = _Image(asyncio.ensure_future(prepare()))
            image.tiles.add_done_callback(lambda _: self._prepared(key, image))
        unit = self._images[key].units.setdefault(number, _Unit())
        unit.waiters += 1
        self._changed.set()
        return unit

    def _prepared(self, key: Hashable, image: _Image) -> None:
        self._changed.set()
        if not image.tiles.cancelled() and isinstance(error := image.tiles.exception(), Exception):
            for number in list(image.units):
                self._finish(key, number, error)

    def _next_batch(self) -> list[tuple[Hashable, int]]:
        ready = [
            (key, image) for key, image in self._images.items() if image.tiles.done() and not image.tiles.exception()
        ]
        turns = [(turn, key, number) for key, image in ready for turn, number in enumerate(image.units)]
        turns.sort(key=lambda entry: entry[0])
        batch = [(key, number) for _, key, number in turns[: min(self._max_batch, max(self._min_batch, len(ready)))]]
        for key, _ in batch:
            self._images[key] = self._images.pop(key)
        return batch

    def _finish(self, key: Hashable, number: int, outcome: bytes | Exception) -> None:
        if isinstance(outcome, bytes):
            self.cache.put((key, number), outcome)
        if key in self._images and number in self._images[key].units:  # unless its callers left meanwhile
            self._forget(key, number).outcome.set_result(outcome)

    def _forget(self, key: Hashable, number: int) -> _Unit:
        image = self._images[key]
        unit = image.units.pop(number)
        if not image.units:
            del self._images[key]
            image.tiles.cancel()
        return unit
