"""Every setting, declared once. The flags and the reference page are derived from these classes."""

import json
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt

from chiasm.families import Family
from chiasm.output.formats import REASONING_FORMATS, TOOL_SYNTAXES

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_MEDIA_LIMITS = {"image": 16, "video": 2}
API_KEY_VARIABLE = "CHIASM_API_KEY"  # keys with spaces between; unlike a flag, other users cannot see it


def _parse_limits(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return json.loads(value)
    pairs = [pair.partition("=") for pair in value.split(",")]
    if not all(equals for _, equals, _ in pairs):
        raise ValueError("write it as image=2,video=0 or as JSON")
    return {kind.strip(): count for kind, _, count in pairs}


def _split_addresses(values: list[str]) -> list[str]:
    addresses = [address.strip() for value in values for address in value.split(",")]
    for address in addresses:
        host, _, port = address.rpartition(":")
        if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
            raise ValueError(f"{address!r} is not HOST:PORT")
    return addresses


def _split_words(values: list[str]) -> list[str]:
    """Takes vLLM's JSON lists too."""
    lists = [json.loads(value) if value.lstrip().startswith('["') else value.split(",") for value in values]
    words = [str(word).strip() for words in lists for word in words]
    if not all(words):
        raise ValueError("a value is empty")
    return words


def _check_keys(keys: list[str]) -> list[str]:
    if not all(key and key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise ValueError("a key must be printable ASCII with no spaces, and not empty")
    return keys


def _check_hosts(hosts: list[str]) -> list[str]:
    for host in hosts:
        if set(host) & set("/*@ ") or host.count(":") == 1:
            raise ValueError(f"{host!r} must be a bare host name or address, with no scheme, port or wildcard")
    return hosts


def _one_of(names: list[str], meaning: str) -> Any:
    def check(value: str) -> str:
        if value not in names:
            raise ValueError(f"it must be one of {', '.join(names)}")
        return value

    return AfterValidator(check), Field(description=f"{meaning} One of {', '.join(names)}.")


_REASONING = _one_of(["auto", "none", *REASONING_FORMATS], "How reasoning is marked; none returns the raw text.")
_TOOL_CALLS = _one_of(["auto", "none", *TOOL_SYNTAXES], "How tool calls are written; none refuses tools.")

Words = Annotated[list[str], AfterValidator(_split_words)]
Host = Annotated[str, Field(description="The address to listen on.")]
Port = Annotated[int, Field(ge=1, le=65535, description="The port to listen on.")]
Addresses = Annotated[list[str], AfterValidator(_split_addresses)]
MediaLimits = Annotated[
    dict[Literal["image", "video"], Annotated[int, Field(ge=0, lt=2**31)]], BeforeValidator(_parse_limits)
]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class ModelOptions(Settings):
    model: str = Field(default=DEFAULT_MODEL, min_length=1, description="A name on the Hugging Face Hub, or a folder.")
    revision: str | None = Field(default=None, description="A branch, tag or commit on the Hub. Default: main.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="The precision. auto is the fastest on this machine."
    )
    max_tiles: PositiveInt | None = Field(
        default=None,
        description="The most tiles for one image, its overview included. Encoder and decoder must agree on it. "
        "Where a model has no tiles, one counts as 448x448 pixels. Default: what the checkpoint uses.",
    )
    max_video_frames: PositiveInt = Field(
        default=256, description="The most frames taken from one video. Encoder and decoder must agree on it."
    )
    load_format: Literal["auto", "safetensors", "dummy"] = Field(
        default="auto", description="dummy serves a config with random weights, to measure speed and memory."
    )


class DecoderOptions(ModelOptions):
    served_model_name: list[str] = Field(
        default=[], description="The names that clients ask for. Default: the model as given."
    )
    max_model_len: int | None = Field(
        default=None, ge=2, description="The most tokens in a prompt and its answer. Default: the checkpoint's."
    )
    max_num_seqs: PositiveInt = Field(default=256, description="The most sequences in one step.")
    max_num_batched_tokens: PositiveInt | None = Field(
        default=None, description="The most tokens in one step. Default: 256 on a CPU, 8192 on a GPU."
    )
    block_size: int = Field(default=16, ge=1, le=1024, description="Tokens in one block of the KV cache.")
    kv_cache_tokens: PositiveInt | None = Field(
        default=None,
        description="The size of the KV cache, in tokens. Default on a CPU: a quarter of the free memory up to "
        "4 GiB, or one full context if that is more.",
    )
    gpu_memory_utilization: float = Field(
        default=0.9, gt=0, le=1, description="The share of a GPU's memory that may be in use once the KV cache is made."
    )
    limit_mm_per_prompt: MediaLimits = Field(
        default={},
        description="The most media in one request, as image=2,video=0 or JSON. With both at 0 no encoder is needed. "
        f"Default: {DEFAULT_MEDIA_LIMITS['image']} images and {DEFAULT_MEDIA_LIMITS['video']} videos.",
    )
    media_placement: Literal["model", "first", "as-written"] = Field(
        default="model",
        description="Where a message's media goes: as the model's makers put it, before the text, or as sent.",
    )
    chat_template: str | None = Field(
        default=None, description="A Jinja file, or a template itself, to use in place of the checkpoint's."
    )
    reasoning_parser: Annotated[str, *_REASONING] = "auto"
    reasoning_start: str | None = Field(default=None, description="A tag of your own that opens reasoning.")
    reasoning_end: str | None = Field(default=None, description="The tag that closes it.")
    tool_call_parser: Annotated[str, *_TOOL_CALLS] = "auto"

    def media_limits(self, family: Family) -> dict[str, int]:
        """Only the kinds that the model takes and the flag allows."""
        limits = DEFAULT_MEDIA_LIMITS | {str(kind): count for kind, count in self.limit_mm_per_prompt.items()}
        return {kind: limits[kind] for kind in (family.vision.placeholders if family.vision else ()) if limits[kind]}


class EncoderOptions(ModelOptions):
    embedding_cache_mib: NonNegativeInt = Field(default=256, description="Each encoder's room for finished tiles.")
    media_cache_mib: NonNegativeInt = Field(
        default=128, description="Each encoder's room for image files, which then need not be sent again."
    )
    max_batch_tiles: PositiveInt | None = Field(
        default=None, description="The most tiles in one pass of the tower. Default: 4 on a CPU, 16 on a GPU."
    )
    max_image_pixels: PositiveInt = Field(default=120_000_000, description="A larger image is refused from its header.")


class GatewayOptions(Settings):
    host: Host = "127.0.0.1"
    port: Port = 8000
    max_body_mib: int = Field(default=64, ge=1, le=120, description="The largest request body.")
    request_timeout: float | None = Field(
        default=None, gt=0, le=86400, description="Seconds after which a request is stopped. Default: never."
    )
    api_key: Annotated[list[str], AfterValidator(_check_keys)] = Field(
        default=[], description=f"Keys that clients must send. Default: those in {API_KEY_VARIABLE}, or else none."
    )
    allowed_origins: Words = Field(default=[], description="Web origins that may call the API (CORS), or *.")
    allowed_media_domains: Annotated[Words, AfterValidator(_check_hosts)] = Field(
        default=[], description="The only hosts that media is fetched from, private or not. Default: any public host."
    )
    max_media_mib: int = Field(default=64, ge=1, le=128, description="The most that is fetched for one request.")
    media_timeout: float = Field(default=10, gt=0, description="Seconds allowed for fetching one request's media.")


class DecoderSettings(DecoderOptions):
    host: Host = "127.0.0.1"
    port: Port = 50051
    encoder_address: Addresses = Field(
        default=["127.0.0.1:50052"], description="Encoders, as HOST:PORT. A DNS name stands for all its addresses."
    )


class EncoderSettings(EncoderOptions):
    host: Host = "127.0.0.1"
    port: Port = 50052


class GatewaySettings(GatewayOptions):
    decoder_address: Addresses = Field(
        default=["127.0.0.1:50051"], description="Decoders, as HOST:PORT. A DNS name stands for all its addresses."
    )


class ServeSettings(GatewayOptions, EncoderOptions, DecoderOptions):
    encoders: PositiveInt = Field(default=1, description="Encoder processes. A model that takes no images gets none.")
    decoders: PositiveInt = Field(default=1, description="Decoder processes.")
