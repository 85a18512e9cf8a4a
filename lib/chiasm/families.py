"""The architectures that Chiasm serves. A row points at one file in the decoder and one in the encoder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vision:
    module: str  # in chiasm_encoder.families
    placeholder: str  # what the chat template writes for an image, and the token that fills a slot


@dataclass(frozen=True)
class Family:
    language: str  # a row of chiasm_decoder.model.variants
    body_prefix: str = "model."  # where the language model's weights are, the output head aside
    head: str = "lm_head"
    vision: Vision | None = None


FAMILIES = {  # by the config's model_type
    "llama": Family("llama"),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "glm4": Family("glm4"),
    "internlm2": Family("internlm2", head="output"),
    "idefics3": Family("llama", "model.text_model.", vision=Vision("idefics3", "<image>")),
}
