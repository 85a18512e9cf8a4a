"""Helpers for `Media` messages: their kind, and the digest by which services refer to a file."""

import asyncio
import hashlib

from chiasm.errors import InvalidRequestError
from chiasm.system.resources import MIB
from chiasm.v1.common_pb2 import KIND_VIDEO, Media
from chiasm.v1.decoder_pb2 import Chat

# A video may be given as a list of frames: this prefix, followed by comma-separated images in base64.
FRAME_LIST_PREFIX = b"video/jpeg;base64,"


def kind_of(media: Media) -> str:
    return "video" if media.kind == KIND_VIDEO else "image"


def has_media(chat: Chat) -> bool:
    return any(part.HasField("media") for message in chat.messages for part in message.content)


def by_digest(media: Media) -> Media:
    """Returns a copy of `media` without the file's bytes. It keeps every other field that affects the embeddings."""
    return Media(
        **{field.name: getattr(media, field.name) for field in Media.DESCRIPTOR.fields if field.name != "data"}
    )


async def digest_of(data: bytes, claimed: str) -> str:
    """Returns the SHA-256 of `data`. Caches are keyed on it, so a digest that the caller `claimed` must match."""
    hashed = await asyncio.to_thread(hashlib.sha256, data) if len(data) > MIB else hashlib.sha256(data)
    if claimed and claimed != hashed.hexdigest():
        raise InvalidRequestError(f"The digest given is not the file's SHA-256, which is {hashed.hexdigest()}.")
    return hashed.hexdigest()
