"""The `chiasm.v1.Encoder` service."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass

import torch

from chiasm.errors import InvalidRequestError, NotFoundError
from chiasm.fingerprint import require_match
from chiasm.machine import MIB
from chiasm.media import digest_of
from chiasm.rpc import Context, errors_as_status
from chiasm.settings import EncoderOptions
from chiasm.v1 import encoder_pb2 as wire
from chiasm.v1 import encoder_pb2_grpc
from chiasm.v1.common_pb2 import DETAIL_LOW, Detail
from chiasm_encoder import pictures
from chiasm_encoder.cache import ByteCache
from chiasm_encoder.families import Layout, VisionModel
from chiasm_encoder.tile_queue import TileQueue
from chiasm_encoder.workers import Workers

_CHUNK_BYTES = MIB


@dataclass(frozen=True)
class _Picture:
    digest: str
    data: bytes
    header: pictures.Header
    layout: Layout


class EncoderService(encoder_pb2_grpc.EncoderServicer):
    def __init__(
        self,
        options: EncoderOptions,
        description: wire.EncoderDescribeResponse,
        model: VisionModel,
        workers: Workers,
        queue: TileQueue,
    ) -> None:
        self._options = options
        self._description = description
        self._model = model
        self._workers = workers
        self._queue = queue
        self._files = ByteCache(options.media_cache_mib * MIB)
        self._received_bytes = 0

    async def Describe(self, request: wire.EncoderDescribeRequest, context: Context) -> wire.EncoderDescribeResponse:
        return self._description

    async def Load(self, request: wire.EncoderLoadRequest, context: Context) -> wire.EncoderLoadResponse:
        return wire.EncoderLoadResponse(
            queued_units=self._queue.queued_units,
            cache_bytes=self._queue.cache.size,
            encoded_units=self._queue.encoded_units,
            cached_units=self._queue.cached_units,
            batches=self._queue.batches,
            received_media_bytes=self._received_bytes,
        )

    async def Plan(self, request: wire.PlanRequest, context: Context) -> wire.PlanResponse:
        async with errors_as_status(context):
            picture = await self._open(request)
            layout = [
                wire.Segment(text=segment) if isinstance(segment, str) else wire.Segment(slots=segment)
                for segment in picture.layout.segments
            ]
            (width, height), corrections = picture.header
            return wire.PlanResponse(
                digest=picture.digest, width=width, height=height, layout=layout, corrections=corrections
            )

    async def Encode(self, request: wire.EncodeRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            picture = await self._open(request)
            count = sum(isinstance(segment, int) for segment in picture.layout.segments)
            numbers = list(dict.fromkeys(request.units or range(count)))
            if max(numbers) >= count:
                raise InvalidRequestError(f"There is no unit {max(numbers)}: the image has {count}, numbered from 0.")
            key = (picture.digest, request.media.detail)
            units = self._queue.encode(
                key, numbers, lambda: self._workers.cut(picture.data, picture.header.size, picture.layout)
            )
            async with aclosing(units):
                async for number, rows in units:
                    for chunk in self._chunks(number, rows):
                        await context.write(chunk)

    async def _open(self, request: wire.PlanRequest | wire.EncodeRequest) -> _Picture:
        if request.HasField("fingerprint"):
            require_match(request.fingerprint, self._description.fingerprint)
        media = request.media
        if media.detail not in Detail.values():
            raise InvalidRequestError(f"The detail {media.detail} is unknown to this encoder.")
        data, digest = media.data, media.digest
        if data or not digest:
            self._received_bytes += len(data)
            digest = await digest_of(data, digest)
        elif not (data := self._files.get(digest) or b""):
            raise NotFoundError(f"This encoder does not hold the file {digest}. Send its bytes.")
        header = await asyncio.to_thread(pictures.measure, data, self._options.max_image_pixels)
        self._files.put(digest, data)
        max_tiles = 1 if media.detail == DETAIL_LOW else self._options.max_tiles
        return _Picture(digest, data, header, self._model.lay_out(*header.size, max_tiles))

    def _chunks(self, unit: int, data: bytes) -> Iterator[wire.EncodeResponse]:
        dtype = self._description.dtype
        row_bytes = self._description.hidden_size * getattr(torch, dtype).itemsize
        chunk_rows = _CHUNK_BYTES // row_bytes
        for first_row in range(0, len(data) // row_bytes, chunk_rows):
            chunk = data[first_row * row_bytes : (first_row + chunk_rows) * row_bytes]
            yield wire.EncodeResponse(
                unit=unit, first_row=first_row, rows=len(chunk) // row_bytes, dtype=dtype, data=chunk
            )
