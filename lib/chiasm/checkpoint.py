"""Finds a model's files, downloading them if need be, and reads what needs no tensor library."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open

from chiasm.errors import StartupError
from chiasm.families import FAMILIES, Family
from chiasm.quantization import Scheme, read_scheme

_WANTED_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "model*.safetensors"]


@dataclass(frozen=True)
class TensorInfo:
    file: Path
    elements: int
    dtype: str  # as safetensors names it


class Checkpoint:
    def __init__(self, name: str, folder: Path, is_dummy: bool = False) -> None:
        self.name = name
        self.is_dummy = is_dummy  # its weights are made up, and its weight files are never read
        self.folder = folder
        if not (folder / "config.json").is_file():
            raise StartupError(f"{name} has no config.json, so it is not a model in the Hugging Face layout.")
        self.config = self.read_json("config.json")
        self.family = _family(name, self.config)
        quantization = self.config.get("quantization_config") or self.text_config.get("quantization_config")
        self.quantization = read_scheme(name, quantization) if quantization else Scheme()

    @classmethod
    def open(cls, name: str, revision: str | None = None, load_format: str = "auto") -> "Checkpoint":
        is_dummy = load_format == "dummy"
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision:
                raise StartupError(f"--revision applies to models on the Hub, and {name} is a folder.")
            return cls(name, folder.absolute(), is_dummy)
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
            raise StartupError(f"The model {name!r} is neither a folder nor a Hub name such as owner/model.")
        # The config comes first, so that an unsupported model is refused before its weights are fetched.
        with _hub_errors(name, revision):
            config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
        commit = cls(name, Path(config).parent).folder.name
        with _hub_errors(name, revision):
            snapshot = huggingface_hub.snapshot_download(
                name,
                revision=commit,
                allow_patterns=_WANTED_FILES,
                ignore_patterns=["*/*", *["*.safetensors"] * is_dummy],
            )
        return cls(name, Path(snapshot), is_dummy)

    def read_json(self, file_name: str) -> dict[str, Any]:
        """The file's object, or an empty one if the checkpoint has no such file."""
        path = self.folder / file_name
        try:
            content = json.loads(path.read_bytes()) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {error}") from error
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object.")
        return content

    @property
    def text_config(self) -> dict[str, Any]:
        config: dict[str, Any] = self.config.get("text_config") or self.config.get("llm_config") or self.config
        return config

    def preprocessing(self, kind: str) -> dict[str, Any]:
        """The processor's settings for "image" or "video", from whichever files this checkpoint's age has."""
        image, processor = self.read_json("preprocessor_config.json"), self.read_json("processor_config.json")
        own = processor.get(f"{kind}_processor") or (
            kind == "video" and self.read_json("video_preprocessor_config.json")
        )
        return {key: value for key, value in (own or image).items() if value is not None}

    @property
    def published_dtype(self) -> str | None:
        return self.config.get("dtype") or self.config.get("torch_dtype")

    @cached_property
    def weight_files(self) -> list[Path]:
        if self.is_dummy:
            return []
        shards = self.read_json("model.safetensors.index.json").get("weight_map", {}).values()
        files = [self.folder / name for name in sorted(set(shards)) or ["model.safetensors"]]
        for file in files:
            if not file.is_file():
                raise StartupError(f"{self.name} lacks {file.name}. Chiasm reads weights in safetensors form only.")
        return files

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        tensors = {}
        for file in self.weight_files:
            try:
                file.open("rb").close()  # safetensors reports any refusal as a missing file
                with safe_open(file, "numpy") as weights:
                    for name in weights.keys():  # noqa: SIM118 (not a dict)
                        view = weights.get_slice(name)
                        tensors[name] = TensorInfo(file, math.prod(view.get_shape()), view.get_dtype())
            except PermissionError as error:
                raise StartupError(f"This process's user may not read {file}.") from error
            except (OSError, SafetensorError) as error:
                raise StartupError(f"{file} is damaged or incomplete: {error}") from error
        return tensors

    def weight_bytes(self, *, language: bool, dtype: str, widened_on_use: bool = True) -> int:
        """The memory that the language model, or else the vision side, takes once loaded."""
        vision = self.family.vision.prefixes if self.family.vision else ()

        def size(name: str, tensor: TensorInfo) -> int:
            if tensor.dtype == "I32":  # eight AWQ codes
                return 8 if dtype == "int8" else 4
            if dtype == "int8":  # an embedding table is not rounded, and a tied head is a rounded copy of it
                return 3 if "embed" in name else 1
            if tensor.dtype == "F8_E4M3":
                return 1
            return 4 if dtype == "float32" and not (tensor.dtype == "BF16" and widened_on_use) else 2

        own = {name: tensor for name, tensor in self.tensors.items() if name.startswith(vision) != language}
        return sum(tensor.elements * size(name, tensor) for name, tensor in own.items())


def _family(name: str, config: dict[str, Any]) -> Family:
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise StartupError(
            f"{name} has the architecture {model_type!r}, which Chiasm does not support. "
            f"Supported: {', '.join(sorted(FAMILIES))}."
        )
    return FAMILIES[model_type]


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except hub_errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision!r} on the Hub.") from error
    except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
        reason = next(filter(None, str(error.__cause__ or error).splitlines()), type(error).__name__).rstrip(".")
        raise StartupError(
            f"The model {name!r} is not a folder, and could not be fetched from the Hugging Face Hub ({reason}). "
            "Check the name and the network; a private or gated model needs HF_TOKEN."
        ) from error
