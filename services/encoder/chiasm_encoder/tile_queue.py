"""Decides what the tower encodes next. Work that several calls want is done once; unwanted work is dropped."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Protocol

from chiasm_encoder.cache import ByteCache
from chiasm_encoder.media.tiles import Tile


class TileReader(Protocol):
    """Gives the pixels of one file's units, one at a time. It is closed when no more are wanted."""

    async def cut(self, unit: int) -> Tile: ...

    def close(self) -> None: ...


@dataclass
class _Unit:
    outcome: asyncio.Future[bytes | Exception] = field(default_factory=asyncio.Future)
    tile: Tile | None = None
    waiters: int = 0
    is_taken: bool = False


@dataclass
class _File:
    reader: TileReader
    units: dict[int, _Unit] = field(default_factory=dict)  # wanted and not yet done, in the order asked
    cutting: asyncio.Future[Tile] | None = None

    def ready(self) -> Iterator[tuple[int, Tile]]:
        for number, unit in self.units.items():
            if unit.tile is None:
                return
            if not unit.is_taken:
                yield number, unit.tile


class TileQueue:
    """Files take turns, so a small one never waits for all of a large one.

    A batch has a tile from each waiting file, up to `max_batch`; it takes more from each to reach `min_batch`.
    It stops short of `max_pixels`, unless its first tile is over that.
    Tiles are cut only one batch ahead, so a long video takes no more memory than a short one.
    """

    def __init__(
        self,
        embed: Callable[[list[Tile]], Awaitable[list[bytes]]],
        cache: ByteCache,
        min_batch: int,
        max_batch: int,
        max_pixels: float,
    ) -> None:
        self.cache = cache
        self.encoded_units = self.cached_units = self.batches = 0
        self._embed = embed
        self._min_batch = min_batch
        self._max_batch = max_batch
        self._max_pixels = max_pixels
        self._files: dict[Hashable, _File] = {}  # in order of turn
        self._batches: dict[asyncio.Task[Sequence[bytes | Exception]], list[_Unit]] = {}  # in the tower now
        self._changed = asyncio.Event()

    @property
    def queued_units(self) -> int:
        return sum(len(file.units) for file in self._files.values())

    async def encode(
        self, key: Hashable, numbers: Sequence[int], new_reader: Callable[[], TileReader]
    ) -> AsyncGenerator[tuple[int, bytes], None]:
        """Yield the units in order. `key` names the file and its options."""
        cached = {number: rows for number in numbers if (rows := self.cache.get((key, number))) is not None}
        self.cached_units += len(cached)
        wanted = {number: self._want(key, number, new_reader) for number in numbers if number not in cached}
        try:
            for number in numbers:
                outcome = cached.pop(number) if number in cached else await asyncio.shield(wanted[number].outcome)
                if isinstance(outcome, Exception):
                    raise outcome
                wanted.pop(number, None)
                yield number, outcome
        finally:
            for number, unit in wanted.items():
                unit.waiters -= 1
                if not unit.waiters and not unit.outcome.done():
                    self._forget(key, number)
            for running, units in self._batches.items():
                if not any(unit.waiters for unit in units):
                    running.cancel()

    async def run(self) -> None:
        """Each call keeps one batch going."""
        while True:
            self._changed.clear()
            if not await self._run_next_batch():
                await self._changed.wait()

    async def _run_next_batch(self) -> bool:
        """Says whether there was one. It is dropped if all its callers leave."""
        if not (batch := self._next_batch()):
            return False
        units = [self._files[key].units[number] for key, number, _ in batch]
        self._batches[running := asyncio.create_task(self._outcomes([tile for _, _, tile in batch]))] = units
        try:
            await asyncio.wait([running])
        finally:
            del self._batches[running]
            running.cancel()
        if not running.cancelled():
            for (key, number, _), outcome in zip(batch, running.result(), strict=True):
                self._finish(key, number, outcome)
        return True

    async def _outcomes(self, tiles: list[Tile]) -> Sequence[bytes | Exception]:
        """The tiles of a batch that fails are tried one by one, so that only a guilty one fails."""
        try:
            outcomes = await self._embed(tiles)
        except Exception as error:
            if len(tiles) == 1:
                return [error]
        else:
            self.encoded_units += len(tiles)
            self.batches += 1
            return outcomes
        return [outcome for tile in tiles for outcome in await self._outcomes([tile])]

    def _want(self, key: Hashable, number: int, new_reader: Callable[[], TileReader]) -> _Unit:
        if key not in self._files:
            self._files[key] = _File(new_reader())
        unit = self._files[key].units.setdefault(number, _Unit())
        unit.waiters += 1
        self._cut_ahead(key)
        return unit

    def _cut_ahead(self, key: Hashable) -> None:
        if (file := self._files.get(key)) is None or file.cutting:
            return
        for number, unit in islice(file.units.items(), 2 * self._min_batch):
            if unit.tile is None:
                file.cutting = asyncio.ensure_future(file.reader.cut(number))
                file.cutting.add_done_callback(partial(self._was_cut, key, file, unit))
                return

    def _was_cut(self, key: Hashable, file: _File, unit: _Unit, cutting: asyncio.Future[Tile]) -> None:
        file.cutting = None
        if cutting.cancelled():
            return
        if isinstance(error := cutting.exception(), Exception):
            self._fail(key, file, error)
        else:
            unit.tile = cutting.result()
            self._cut_ahead(key)
            self._changed.set()

    def _fail(self, key: Hashable, file: _File, error: Exception) -> None:
        if file.units:
            del self._files[key]
            file.reader.close()
        while file.units:
            file.units.popitem()[1].outcome.set_result(error)

    def _next_batch(self) -> list[tuple[Hashable, int, Tile]]:
        turns = [(turn, key, *ready) for key, file in self._files.items() for turn, ready in enumerate(file.ready())]
        size = min(self._max_batch, max(self._min_batch, sum(turn == 0 for turn, *_ in turns)))
        batch: list[tuple[Hashable, int, Tile]] = []
        pixels = 0
        for _, key, number, tile in sorted(turns, key=lambda entry: entry[0])[:size]:
            pixels += tile.shape[1] * tile.shape[2]
            if batch and pixels > self._max_pixels:
                break
            batch.append((key, number, tile))
            self._files[key] = self._files.pop(key)
            self._files[key].units[number].is_taken = True
        return batch

    def _finish(self, key: Hashable, number: int, outcome: bytes | Exception) -> None:
        if isinstance(outcome, bytes):
            self.cache.put((key, number), outcome)
        if key in self._files and number in self._files[key].units:  # unless its callers left meanwhile
            self._forget(key, number).outcome.set_result(outcome)

    def _forget(self, key: Hashable, number: int) -> _Unit:
        file = self._files[key]
        unit = file.units.pop(number)
        unit.tile = None
        self._cut_ahead(key)
        self._changed.set()
        if not file.units:
            del self._files[key]
            if file.cutting:
                file.cutting.cancel()
            file.reader.close()
        return unit
