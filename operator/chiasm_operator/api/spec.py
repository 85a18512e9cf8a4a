"""A ModelDeployment's spec. The CRD is derived from it, and its engine settings from the flags.

Stored objects must open in every later release: add fields with defaults, and never change a default.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, create_model

from chiasm.checks.suite import DEFAULT_TOLERANCE, Check, Tolerance
from chiasm.cluster.status import Role
from chiasm.documents import Declaration, Json, rules, short_digest
from chiasm.settings import ServeSettings

_DNS_NAME = "[a-z0-9]([-a-z0-9.]*[a-z0-9])?"
_HUB_NAME = "[A-Za-z0-9_][A-Za-z0-9_.-]*"
_ObjectName = Annotated[str, Field(pattern=f"^{_DNS_NAME}$", max_length=253)]
_KeyName = Annotated[str, Field(pattern="^[-._a-zA-Z0-9]+$", max_length=253)]
_Url = Annotated[str, Field(pattern=r"^https?://[^\s/?#]+(/[^\s?#]*)?$", max_length=2048)]
_Count = Annotated[int, Field(ge=0, le=10_000)]
_Seconds = Annotated[int, Field(ge=1, le=604_800)]
Quantity = (
    NonNegativeInt
    | Annotated[str, Field(pattern=r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|[eE][0-9]+)?$", max_length=32)]
)


class Section(Declaration):
    def settings(self) -> Json:
        """The services' settings that it changes from their defaults."""
        changed = self.model_dump(exclude_defaults=True)
        return {_SETTING_OF[name]: value for name, value in changed.items() if name in _SETTING_OF}


_SETTING_OF: dict[str, str] = {}  # by field


def _with_settings(*names: str, **renamed: str) -> Any:
    """A base class whose fields are those of the flags."""
    settings = {name: name for name in names} | renamed
    _SETTING_OF.update(settings)
    declared = {name: ServeSettings.model_fields[setting] for name, setting in settings.items()}
    fields: Any = {name: (field.annotation, field) for name, field in declared.items()}
    return create_model("Settings", __base__=Section, **fields)


class TokenSecret(Declaration):
    name: _ObjectName = Field(description="A Secret in this namespace.")
    key: _KeyName = Field(default="token", description="The key that holds the token.")


class CaConfigMap(Declaration):
    name: _ObjectName = Field(description="A ConfigMap in this namespace.")
    key: _KeyName = Field(default="ca.crt", description="The key that holds the certificates, as PEM.")


class Hub(Declaration):
    mirror: _Url | None = Field(default=None, description="A server to use in place of https://huggingface.co.")
    proxy: _Url | None = Field(default=None, description="An HTTP proxy through which to reach it.")
    ca_config_map: CaConfigMap | None = Field(default=None, description="The only authorities to trust for it.")


class Model(_with_settings("dtype", "quantization", "load_format", "stuck_timeout")):  # type: ignore[misc]
    model_config = rules(
        {
            f"self.source.matches('^(hf://{_HUB_NAME}(/{_HUB_NAME})?|pvc://{_DNS_NAME}(/.*)?)$')": (
                "source must be hf://owner/model or pvc://claim/path; a branch or commit goes in revision"
            ),
            "!self.source.matches('/[.][.](/|$)')": "source must not climb with ..",
            "self.source.startsWith('hf://') || !(has(self.revision) || has(self.tokenSecret) || has(self.cacheClaim) "
            "|| has(self.hub))": "revision, tokenSecret, cacheClaim and hub apply only to an hf:// source",
        }
    )

    source: str = Field(max_length=1024, description="hf://owner/model, or pvc://claim/path for a folder on a volume.")
    revision: str | None = Field(
        default=None,
        pattern=r"^[A-Za-z0-9_][^\s]*$",
        max_length=255,
        description="A branch, tag or full commit. Each revision pins it to a commit. Default: main.",
    )
    token_secret: TokenSecret | None = Field(default=None, description="A token, for a private or gated model.")
    cache_claim: _ObjectName | None = Field(
        default=None, description="A ReadWriteMany claim that keeps downloads. Default: each pod downloads its own."
    )
    hub: Hub | None = Field(default=None, description="How to reach the Hub from a closed network.")

    @property
    def hub_name(self) -> str | None:
        return self.source.removeprefix("hf://") if self.source.startswith("hf://") else None


class Limits(Declaration):
    image: _Count | None = Field(default=None, description="The most pictures in a request. Default: 16.")
    video: _Count | None = Field(default=None, description="The most videos in a request. Default: 2.")


class Media(_with_settings("max_tiles", "max_video_frames", placement="media_placement")):  # type: ignore[misc]
    limits: Limits = Field(default=Limits(), description="With both at 0 there is no encoder.")


_PARSERS = _with_settings(
    "reasoning_start", "reasoning_end", reasoning="reasoning_parser", tool_calls="tool_call_parser"
)


class Parsers(_PARSERS):  # type: ignore[misc, valid-type]
    model_config = rules(
        {
            "has(self.reasoningStart) == has(self.reasoningEnd)": "reasoningStart and reasoningEnd go together",
            "!has(self.reasoningStart) || self.reasoning == 'auto'": "give either reasoning or tags of your own",
        }
    )


class Autoscaling(Declaration):
    model_config = rules(
        {
            "self.mode == 'external' || has(self.max)": "max is required, unless mode is external",
            "self.mode != 'external' || (!has(self.max) && !has(self.min))": "with external, the HPA has min and max",
            "!has(self.min) || !has(self.max) || self.min <= self.max": "min must not be above max",
        }
    )

    mode: Literal["operator", "external"] = Field(
        default="operator", description="external leaves the Deployment's replicas to an HPA or KEDA."
    )
    min: _Count | None = Field(
        default=None, description="With 0 it sleeps when idle, and a request wakes it. Default: 1."
    )
    max: Annotated[_Count, Field(ge=1)] | None = Field(default=None, description="The most replicas.")
    scale_up_seconds: _Seconds = Field(default=10, description="How long load must last before replicas are added.")
    scale_down_seconds: _Seconds = Field(default=300, description="How long it must be gone before they are removed.")


class EncoderAutoscaling(Autoscaling):
    target_queue: int = Field(default=32, ge=1, description="Queued units, such as tiles, for each replica.")


class DecoderAutoscaling(Autoscaling):
    target_queue: int = Field(default=4, ge=1, description="Sequences waiting for each replica.")
    target_kv_use: float = Field(default=0.7, gt=0, le=1, description="The share of each KV cache in use.")


class Resources(Declaration):
    model_config = rules(
        {
            f"!has(self.{side}) || !('nvidia.com/gpu' in self.{side} || 'amd.com/gpu' in self.{side})": (
                "ask for GPUs with gpus, which also chooses the image"
            )
            for side in ("requests", "limits")
        }
    )

    requests: dict[str, Quantity] = Field(
        default={}, max_length=16, description="As for a container. Write 0.5 as 500m."
    )
    limits: dict[str, Quantity] = Field(default={}, max_length=16, description="As for a container. GPUs go in gpus.")


class Toleration(Declaration):
    key: str | None = Field(default=None, description="The taint's key. Default: any.")
    operator: Literal["Equal", "Exists"] | None = Field(default=None, description="How values are compared.")
    value: str | None = Field(default=None, description="The taint's value.")
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = Field(
        default=None, description="The taint's effect."
    )
    toleration_seconds: int | None = Field(default=None, description="How long NoExecute is borne.")


class PodOverrides(Declaration):
    metadata: Json = Field(default={}, description="Labels and annotations.")
    spec: Json = Field(default={}, description="A part of a pod's spec. The container is named after its role.")


class Pods(Declaration):
    replicas: _Count = Field(default=1, description="How many pods. With autoscaling, the number to go on from.")
    gpu_resource: str = Field(
        default="nvidia.com/gpu",
        pattern=f"^{_DNS_NAME}/[-A-Za-z0-9_.]+$",
        description="The resource that gpus asks for.",
    )
    resources: Resources = Field(default=Resources(), description="CPU and memory.")
    node_selector: dict[str, str] = Field(default={}, description="As for a pod.")
    tolerations: list[Toleration] = Field(default=[], description="As for a pod.")
    affinity: Json = Field(default={}, description="As for a pod.")
    topology_spread_constraints: list[Json] = Field(default=[], description="As for a pod.")
    pod_overrides: PodOverrides = Field(default=PodOverrides(), description="Merged into the pod template last.")


_ENCODER = _with_settings(
    "embedding_cache_mib",
    "media_cache_mib",
    "max_batch_tiles",
    "max_batch_mib",
    "max_image_pixels",
    "media_memory_mib",
    "media_decode_timeout",
)
_DECODER = _with_settings(
    "max_model_len",
    "max_num_seqs",
    "max_queued_requests",
    "max_encoding_requests",
    "max_buffered_mib",
    "max_embedding_mib",
    "grammar_memory_mib",
    "grammar_timeout",
    "max_num_batched_tokens",
    "block_size",
    "kv_cache_tokens",
    "gpu_memory_utilization",
    "enforce_eager",
    "chat_template",
)
_OF_OWN_PODS = [
    "gpus",
    "autoscaling",
    "resources",
    "nodeSelector",
    "tolerations",
    "affinity",
    "topologySpreadConstraints",
]


class Encoder(_ENCODER, Pods):  # type: ignore[misc, valid-type]
    model_config = rules(
        {
            f"!self.colocate || (self.replicas == 1 && {' && '.join(f'!has(self.{it})' for it in _OF_OWN_PODS)} "
            "&& !has(self.podOverrides))": "a colocated encoder has no pods of its own: set replicas, GPUs, resources "
            "and placement on the decoder"
        }
    )

    gpus: int | None = Field(
        default=None,
        ge=0,
        le=1,
        description="Default: 1 if the decoder has any, and then also its gpuResource, nodeSelector and tolerations.",
    )
    colocate: bool = Field(default=False, description="Run it in the decoder's container, on its first GPU.")
    autoscaling: EncoderAutoscaling | None = Field(default=None, description="Follows the queued units.")


class Decoder(_DECODER, Pods):  # type: ignore[misc, valid-type]
    model_config = rules(
        {
            "!has(self.maxModelLen) || !has(self.kvCacheTokens) || self.kvCacheTokens >= self.maxModelLen": (
                "kvCacheTokens must hold one request of maxModelLen"
            )
        }
    )

    gpus: int = Field(default=0, ge=0, le=64, description="For each pod. It is also the tensor-parallel size.")
    autoscaling: DecoderAutoscaling | None = Field(default=None, description="Follows the queue and the KV cache.")


_BY_NAME = Field(json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]})
_DISTINCT = Field(json_schema_extra={"x-kubernetes-list-type": "set"})


class Rollout(Declaration):
    strategy: Literal["Surge", "Recreate"] = Field(
        default="Surge", description="Surge starts a revision beside the active one. Recreate stops that one first."
    )
    checks: Annotated[list[Check], _BY_NAME] = Field(
        default=[], max_length=32, description="Requests to compare revisions on, besides the built-in ones."
    )
    tolerance: Tolerance = DEFAULT_TOLERANCE
    progress_deadline_seconds: _Seconds = Field(
        default=3600, description="How long a revision may take to start and be checked, before Recreate rolls it back."
    )


class Spec(Declaration):
    model_config = rules(
        {
            "self.model.quantization != 'int8' || (self.model.dtype != 'float16' && self.decoder.gpus == 0 && "
            "(!has(self.encoder) || !has(self.encoder.gpus) || self.encoder.gpus == 0))": (
                "model.quantization int8 runs only on CPUs, at float32 or bfloat16"
            ),
            "!has(self.encoder) || !has(self.media) || !has(self.media.limits) || !has(self.media.limits.image) || "
            "!has(self.media.limits.video) || self.media.limits.image + self.media.limits.video > 0": (
                "media.limits allows no media, so leave encoder out"
            ),
        }
    )

    model: Model = Field(description="The checkpoint.")
    served_names: Annotated[list[Annotated[str, Field(pattern="^[!-~]+$", max_length=253)]], _DISTINCT] = Field(
        default=[], max_length=16, description="The names that clients ask for. Default: the resource's name."
    )
    image: str | None = Field(
        default=None, pattern=r"^\S+$", description="Pins both roles' image. Default: the operator's, for CPU or CUDA."
    )
    media: Media = Field(default=Media(), description="Pictures and videos.")
    parsers: Parsers = Field(default=Parsers(), description="How reasoning and tool calls are told from the answer.")
    encoder: Encoder | None = Field(default=None, description="Left out: one, if the checkpoint has a vision tower.")
    # The scale subresource needs decoder.replicas in every stored object.
    decoder: Decoder = Field(default=Decoder(), json_schema_extra={"x-always": True}, description="The language model.")
    drain_seconds: _Seconds = Field(default=120, description="How long a stopping pod may finish its requests.")
    rollout: Rollout = Field(default=Rollout(), description="How one revision replaces another.")

    def of(self, role: Role) -> Decoder | Encoder:
        if role == "decoder":
            return self.decoder
        encoder = self.encoder or Encoder()
        if encoder.gpus is not None or not self.decoder.gpus:
            return encoder
        inherited = {"gpu_resource", "node_selector", "tolerations"} - encoder.model_dump(exclude_defaults=True).keys()
        return encoder.model_copy(update={name: getattr(self.decoder, name) for name in inherited})

    def gpus(self, role: Role) -> int:
        asked = self.of(role).gpus
        return min(1, self.decoder.gpus) if asked is None else asked

    @property
    def colocates(self) -> bool:
        return self.encoder is not None and self.encoder.colocate

    @property
    def media_limits(self) -> dict[str, int]:
        return dict(self.media.limits.to_json())

    def digest(self, images: Json) -> str:
        """Of what decides the pods. Defaults are left out, so a field that a later release adds changes nothing."""
        scaling = {"replicas", "autoscaling"}
        without: Any = {"image": True, "rollout": True, "encoder": scaling, "decoder": scaling}
        fields = self.model_dump(exclude_defaults=True, exclude=without)
        return short_digest([{name: value for name, value in fields.items() if value}, images])
