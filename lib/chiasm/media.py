"""How media is named."""

import asyncio
import hashlib

from chiasm.errors import InvalidRequestError
from chiasm.machine import MIB


async def digest_of(data: bytes, claimed: str) -> str:
    """Caches are keyed on the digest, so a caller's claim is checked and never trusted."""
    hashed = await asyncio.to_thread(hashlib.sha256, data) if len(data) > MIB else hashlib.sha256(data)
    if claimed and claimed != hashed.hexdigest():
        raise InvalidRequestError(f"The digest given is not the file's SHA-256, which is {hashed.hexdigest()}.")
    return hashed.hexdigest()
