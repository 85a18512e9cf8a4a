"""What an encoder and a decoder must agree on before they work together."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from chiasm.checkpoint import Checkpoint
from chiasm.documents import short_digest
from chiasm.errors import MismatchError
from chiasm.settings import ModelOptions
from chiasm.v1.common_pb2 import Fingerprint


def take_fingerprint(checkpoint: Checkpoint, options: ModelOptions) -> Fingerprint:
    """Depends on content alone, so a copy of a checkpoint matches its original."""
    with ThreadPoolExecutor() as threads:
        weights = list(threads.map(_file_digest, checkpoint.weight_files))
    preprocessing = [checkpoint.preprocessing(kind) for kind in ("image", "video")]
    return Fingerprint(
        parts={
            "config": short_digest(checkpoint.config),
            "weights": "dummy" if checkpoint.is_dummy else short_digest(weights),
            "preprocessing": short_digest(preprocessing),
            "--max-tiles": str(options.max_tiles or "unset"),
            "--max-video-frames": str(options.max_video_frames),
            **({"--quantization": "int8"} if options.quantization == "int8" else {}),
        }
    )


def require_match(decoder: Fingerprint, encoder: Fingerprint) -> None:
    differences = [
        f"{part} (decoder: {decoder.parts.get(part, 'none')}, encoder: {encoder.parts.get(part, 'none')})"
        for part in sorted({*decoder.parts, *encoder.parts})
        if decoder.parts.get(part) != encoder.parts.get(part)
    ]
    if differences:
        raise MismatchError(f"The decoder and the encoder differ in {' and '.join(differences)}.")


def _file_digest(path: Path) -> str:
    # The Hub's cache names a large file after its SHA-256, which saves reading it.
    target = path.resolve()
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
