"""How media is named."""

import asyncio
import hashlib

from chiasm.errors import InvalidRequestError
from chiasm.system.resources import MIB
from chiasm.v1.common_pb2 import KIND_VIDEO, Media
from chiasm.v1.decoder_pb2 import Chat

# A video may be given as this, followed by its frames: images in base64, with commas between them.
FRAME_LIST_PREFIX = b"video/jpeg;base64,"


def kind_of(media: Media) -> str:
    return "video" if media.kind == KIND_VIDEO else "image"


def has_media(chat: Chat) -> bool:
    return any(part.HasField("media") for message in chat.messages for part in message.content)


def by_digest(media: Media) -> Media:
    """Everything that decides the embeddings, without the bytes."""
    return Media(
        **{field.name: getattr(media, field.name) for field in Media.DESCRIPTOR.fields if field.name != "data"}
    )


async def digest_of(data: bytes, claimed: str) -> str:
    """Caches are keyed on the digest, so a caller's claim is checked and never trusted."""
    hashed = await asyncio.to_thread(hashlib.sha256, data) if len(data) > MIB else hashlib.sha256(data)
    if claimed and claimed != hashed.hexdigest():
        raise InvalidRequestError(f"The digest given is not the file's SHA-256, which is {hashed.hexdigest()}.")
    return hashed.hexdigest()
