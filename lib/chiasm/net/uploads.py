"""Both ends of the `Upload` call, which sends a large file in pieces.

Inside a request, a file is copied several times at each end, and each copy holds the GIL. For tens of megabytes that
pauses every stream of the process.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc

from chiasm.errors import UnavailableError
from chiasm.limits import require_within
from chiasm.net.rpc import MAX_MESSAGE_BYTES, Context
from chiasm.system.resources import MIB
from chiasm.v1.common_pb2 import UploadRequest, UploadResponse

Files: TypeAlias = Mapping[str, bytes]  # by digest

_PIECE_BYTES = MIB  # a file that is no larger goes inside its request


def is_large(data: bytes) -> bool:
    return len(data) > _PIECE_BYTES


def can_upload(missing_features: Collection[str]) -> bool:
    return "UploadRequest.data" not in missing_features


@asynccontextmanager
async def uploaded(stub: Any, data: bytes, cache_salt: str) -> AsyncIterator[None]:
    """Inside the block, requests to that service can name the file by its digest. Fails as any gRPC call does."""
    is_over = asyncio.Event()

    async def pieces() -> AsyncIterator[UploadRequest]:
        for start in range(0, len(data), _PIECE_BYTES):
            yield UploadRequest(cache_salt=cache_salt, size=len(data), data=data[start : start + _PIECE_BYTES])
        await is_over.wait()

    call = stub.Upload(pieces())
    try:
        if await call.read() is grpc.aio.EOF:
            raise UnavailableError("A file's upload was not confirmed.")
        yield
    finally:
        is_over.set()
        call.cancel()


class Uploads:
    """The files whose `Upload` calls are open."""

    def __init__(self) -> None:
        self._files: dict[tuple[str, str], list[bytes]] = {}  # by salt and digest: one entry for each open call

    def get(self, cache_salt: str, digest: str) -> bytes:
        """Empty if there is no such file."""
        return self._files.get((cache_salt, digest), [b""])[0]

    async def serve(self, context: Context, reserve: Callable[[int], None] = lambda size: None) -> None:
        """Handles one call. `reserve` is given the file's size, and may refuse it."""
        if (first := await context.read()) is grpc.aio.EOF:
            return
        require_within("size", first.size, 1, MAX_MESSAGE_BYTES)
        reserve(first.size)
        digest, data = await _receive(first, context)
        holders = self._files.setdefault(key := (first.cache_salt, digest), [])
        holders.append(data := holders[0] if holders else data)
        try:
            await context.write(UploadResponse(digest=digest))
            await context.read()
        finally:
            holders.pop()
            if not holders:
                del self._files[key]


async def _receive(first: UploadRequest, context: Context) -> tuple[str, bytes]:
    pieces = [first.data]
    size, hashed = len(pieces[0]), hashlib.sha256(pieces[0])
    while size < first.size and (request := await context.read()) is not grpc.aio.EOF and (piece := request.data):
        pieces.append(piece)
        hashed.update(piece)
        size += len(piece)
    require_within("the upload", size, first.size, first.size, "The size of")
    return hashed.hexdigest(), await asyncio.to_thread(b"".join, pieces)  # which releases the GIL
