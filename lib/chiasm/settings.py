"""Every setting, declared once. The flags and the reference page are derived from these classes."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from chiasm.models.registry import Family
from chiasm.output.formats import REASONING_FORMATS, TOOL_SYNTAXES

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_MEDIA_LIMITS = {"image": 16, "video": 2}
DECODER_PORT, ENCODER_PORT = 50051, 50052
API_KEY_VARIABLE = "CHIASM_API_KEY"  # keys with spaces between; unlike a flag, other users cannot see it


def flag_for(name: str) -> str:
    return "--" + name.replace("_", "-")


def to_flags(values: Mapping[str, Any]) -> list[str]:
    """Settings by name, as a command line."""
    flags = []
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            # Joined by "=", a value that starts with a dash is still a value.
            text = item if isinstance(item, str) else json.dumps(item)
            flags.append(flag_for(name) if item is True else f"{flag_for(name)}={text}")
    return flags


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


def _check_proxy(url: str | None) -> str | None:
    if url is not None and not ((parts := urlsplit(url)).scheme in ("http", "https") and parts.hostname):
        raise ValueError("it must be an http or https URL, such as http://proxy:3128")
    return url


def _one_of(names: list[str], meaning: str) -> Any:
    def check(value: str) -> str:
        if value not in names:
            raise ValueError(f"it must be one of {', '.join(names)}")
        return value

    return AfterValidator(check), Field(
        description=f"{meaning} One of {', '.join(names)}.", json_schema_extra={"enum": [*names]}
    )


_REASONING = _one_of(["auto", "none", *REASONING_FORMATS], "How reasoning is marked; none returns the raw text.")
_TOOL_CALLS = _one_of(["auto", "none", *TOOL_SYNTAXES], "How tool calls are written; none refuses tools.")

Words = Annotated[list[str], AfterValidator(_split_words)]
Host = Annotated[str, Field(description="The address to listen on. An empty one stands for all, IPv4 and IPv6.")]
Port = Annotated[int, Field(ge=1, le=65535, description="The port to listen on.")]
Addresses = Annotated[list[str], AfterValidator(_split_addresses)]
Namespace = Annotated[str | None, Field(description="The only namespace to follow. Default: all.")]
BufferedMib = Annotated[
    PositiveInt,
    Field(
        description="Memory for the bodies, media, prompts and unsent replies of all requests in one gateway or "
        "decoder. When it is full, requests that need more than 64 KiB get a 503."
    ),
]
MediaLimits = Annotated[
    dict[Literal["image", "video"], Annotated[int, Field(ge=0, lt=2**31)]], BeforeValidator(_parse_limits)
]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class Process(Settings):
    host: Host = "127.0.0.1"
    port: Port
    metrics_port: int | None = Field(
        default=None,
        ge=1,
        le=65535,
        description="A port for /metrics and /health. Each further process of serve or pair takes the next one.",
    )
    log_format: Literal["text", "json"] = Field(default="text", description="How log lines are written.")
    tls_dir: str | None = Field(
        default=None, min_length=1, description="A folder with ca.crt, tls.crt and tls.key, for mutual TLS on gRPC."
    )


class Listener(Process):
    otlp_traces_endpoint: str | None = Field(
        default=None, pattern="^(grpc|https?)://.", description="An OpenTelemetry collector's gRPC address, as a URL."
    )
    shutdown_delay: float = Field(
        default=0, ge=0, description="Seconds after SIGTERM in which health checks fail and requests are still taken."
    )
    shutdown_timeout: float = Field(
        default=25, ge=0, description="Seconds that running requests then have to finish. Ctrl-C ends them at once."
    )


class ModelOptions(Settings):
    model: str = Field(default=DEFAULT_MODEL, min_length=1, description="A name on the Hugging Face Hub, or a folder.")
    revision: str | None = Field(default=None, description="A branch, tag or commit on the Hub. Default: main.")
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        default="auto", description="The precision. auto is the fastest on this machine."
    )
    quantization: Literal["none", "int8", "awq", "fp8"] = Field(
        default="none",
        description="int8 rounds the matrices of tower and decoder as they load, on CPUs only. "
        "AWQ and FP8 checkpoints need no flag: awq and fp8 only refuse any other.",
    )
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="auto takes a GPU if there is one.")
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
    stuck_timeout: int = Field(
        default=120, ge=1, le=86400, description="Seconds in one layer of the model, after which a service exits."
    )

    @property
    def weight_type(self) -> str:
        return "int8" if self.quantization == "int8" else self.dtype


class DecoderOptions(ModelOptions):
    served_model_name: list[str] = Field(
        default=[], description="The names that clients ask for. Default: the model as given."
    )
    max_model_len: int | None = Field(
        default=None, ge=2, description="The most tokens in a prompt and its answer. Default: the checkpoint's."
    )
    max_num_seqs: PositiveInt = Field(default=256, description="The most sequences in one step.")
    max_queued_requests: NonNegativeInt = Field(
        default=1024,
        description="A decoder holds this many requests beyond --max-num-seqs, of text and with media each. "
        "More get a 503.",
    )
    max_encoding_requests: PositiveInt | None = Field(
        default=None,
        description="A decoder holds this many requests with media that have no first token yet. More get a 503. "
        "Default: as many as it holds with media.",
    )
    max_buffered_mib: BufferedMib = 1024
    max_embedding_mib: PositiveInt = Field(
        default=1024,
        description="Memory for the image and video embeddings that a decoder holds. Requests wait their turn for it, "
        "and one that needs more runs alone.",
    )
    grammar_memory_mib: int = Field(
        default=1024,
        ge=64,
        description="Memory for the processes that enforce JSON schemas and tool calls. Half is for compiling and "
        "caching grammars, and half for running requests.",
    )
    grammar_timeout: int = Field(
        default=10,
        ge=1,
        description="Seconds of processor time allowed for compiling a request's grammar, and for each of its steps.",
    )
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
    tensor_parallel_size: PositiveInt = Field(
        default=1, description="The GPUs that one decoder spreads over, with a process for each."
    )
    enforce_eager: bool = Field(default=False, description="Decode on a GPU without CUDA graphs.")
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
        default=None, description="A Jinja template, or a file with one, to use in place of the checkpoint's."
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
    max_batch_mib: PositiveInt = Field(
        default=1024, description="The tower's working memory for one pass. A larger tile goes alone."
    )
    max_image_pixels: PositiveInt = Field(default=120_000_000, description="A larger image is refused from its header.")
    media_memory_mib: int = Field(
        default=2048,
        ge=256,
        description="Memory for the processes that decode images and videos. Files wait their turn for it, and one "
        "that needs more than a quarter is decoded with no other of its kind.",
    )
    media_decode_timeout: int = Field(
        default=120, ge=1, description="Seconds of processor time allowed for decoding one image or video."
    )


class GatewayOptions(Listener):
    port: Port = 8000
    strict_requests: bool = Field(
        default=False, description="Refuse a request with unknown fields. Otherwise they are ignored and reported."
    )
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
    media_proxy: Annotated[str | None, AfterValidator(_check_proxy)] = Field(
        default=None, description="The URL of an HTTP proxy through which media is fetched. Default: none."
    )
    max_media_mib: int = Field(default=64, ge=1, le=128, description="The most that is fetched for one request.")
    media_timeout: float = Field(default=10, gt=0, description="Seconds allowed for fetching one request's media.")
    max_requests: PositiveInt = Field(default=4096, description="The most requests in a gateway. More get a 503.")
    max_buffered_mib: BufferedMib = 1024
    max_reply_mib: PositiveInt = Field(
        default=256,
        description="The most that a gateway keeps of one reply: all of it if it is not streamed, and else the part "
        "that the client has not read.",
    )
    key_requests_per_minute: PositiveInt | None = Field(
        default=None, description="Each API key's limit in a gateway. More get a 429. Default: none."
    )
    key_tokens_per_minute: PositiveInt | None = Field(
        default=None, description="The same, for the tokens of prompts and answers together. Default: none."
    )
    client_timeout: int = Field(
        default=30,
        ge=1,
        le=86400,
        description="Seconds after which a connection is dropped if it is idle, has not finished its headers, has "
        "stopped sending its body or has stopped reading.",
    )
    resume_timeout: float = Field(
        default=60, ge=0, description="Seconds that a request whose decoder is lost waits for another."
    )
    max_tries: PositiveInt = Field(
        default=3, description="A request is given up when this many decoders are lost at the same point of its answer."
    )
    log_requests: bool = Field(default=False, description="Log each request's id, status, time and token counts.")

    @model_validator(mode="after")
    def _rates_need_keys(self) -> Self:
        for name in ("key_requests_per_minute", "key_tokens_per_minute"):
            if getattr(self, name) and not self.api_key:
                raise ValueError(f"{flag_for(name)} needs --api-key")
        return self


class DecoderSettings(Listener, DecoderOptions):
    port: Port = DECODER_PORT
    encoder_address: Addresses = Field(
        default=["127.0.0.1:50052"], description="Encoders, as HOST:PORT. A DNS name stands for all its addresses."
    )


class EncoderSettings(Listener, EncoderOptions):
    port: Port = ENCODER_PORT


class PairSettings(Listener, EncoderOptions, DecoderOptions):
    port: Port = DECODER_PORT
    encoder_port: Annotated[Port, Field(description="The encoder's port.")] = ENCODER_PORT


class GatewaySettings(GatewayOptions):
    decoder_address: Addresses = Field(
        default=["127.0.0.1:50051"], description="Decoders, as HOST:PORT. A DNS name stands for all its addresses."
    )
    kubernetes: bool = Field(default=False, description="Follow ModelDeployments, in place of --decoder-address.")
    namespace: Namespace = None
    operator_address: Addresses = Field(default=[], description="Operators to tell when a model should wake.")
    max_held_requests: NonNegativeInt = Field(default=64, description="The most that wait for one model to wake.")
    hold_timeout: float = Field(default=300, gt=0, description="Seconds that a request waits for its model to wake.")

    @model_validator(mode="after")
    def _one_source_of_models(self) -> Self:
        cluster_only = {"namespace", "operator_address", "max_held_requests", "hold_timeout"}
        for name in sorted(self.model_fields_set & ({"decoder_address"} if self.kubernetes else cluster_only)):
            raise ValueError(f"{flag_for(name)} {'cannot go with' if self.kubernetes else 'needs'} --kubernetes")
        return self


class OperatorSettings(Process):
    port: Port = 8080
    namespace: Namespace = None
    own_namespace: str = Field(default="default", description="Where the gateway runs, and where the Lease is kept.")
    gateway_url: str = Field(default="http://127.0.0.1:8000", pattern="^https?://", description="Checks go through it.")
    api_key: str | None = Field(default=None, description=f"A key of that gateway. Default: {API_KEY_VARIABLE}.")
    cpu_image: str = Field(default="chiasm:cpu", description="The image of services with no GPU.")
    cuda_image: str = Field(default="chiasm:cuda", description="The image of services with a GPU.")
    image_pull_secret: list[str] = Field(default=[], description="Secrets for those images, in each model's namespace.")
    network_policies: bool = Field(default=False, description="Give each model a NetworkPolicy.")
    max_rollouts: PositiveInt = Field(default=1, description="How many models are upgraded at a time.")
    lease_seconds: int = Field(default=15, ge=2, description="How long a standby waits for a leader that is silent.")
    tls_secret: str | None = Field(
        default=None, description="The Secret, in each model's namespace, for its --tls-dir."
    )
    model_traces_endpoint: str | None = Field(
        default=None, pattern="^(grpc|https?)://.", description="Each model's --otlp-traces-endpoint."
    )

    @model_validator(mode="after")
    def _tls_on_both_sides(self) -> Self:
        if bool(self.tls_dir) != bool(self.tls_secret):
            raise ValueError("--tls-dir and --tls-secret go together")
        return self


class ServeSettings(GatewayOptions, EncoderOptions, DecoderOptions):
    encoders: PositiveInt = Field(default=1, description="Encoder processes. A model that takes no images gets none.")
    decoders: PositiveInt = Field(default=1, description="Decoder processes.")
