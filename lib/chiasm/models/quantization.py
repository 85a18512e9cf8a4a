"""Which published quantizations load. Only weights stay quantized: activations and the KV cache never are."""

from typing import NamedTuple

from chiasm.documents import Json
from chiasm.errors import StartupError


class Scheme(NamedTuple):
    name: str = "none"  # or awq, or fp8
    block: tuple[int, int] | None = None  # the rows and columns that share a scale; None is all columns


def read_scheme(model: str, config: Json) -> Scheme:
    """`config` is a quantization_config."""
    method = str(config.get("quant_method", "an unnamed scheme")).lower()
    scheme = _READERS[method](config) if method in _READERS else ""
    if isinstance(scheme, str):
        raise StartupError(
            f"{model} is quantized with {method}{scheme and f' ({scheme})'}, which Chiasm does not support. "
            "It takes 4-bit AWQ in the gemm layout, and FP8."
        )
    return scheme


def _unusual(config: Json, **usual: object) -> str:
    found = {key: str(config.get(key, value)).lower() for key, value in usual.items()}
    return ", ".join(f"{key} {found[key]}" for key, value in usual.items() if found[key] != str(value).lower())


def _awq(config: Json) -> Scheme | str:
    group = int(config.get("group_size") or config.get("q_group_size") or 128)
    unusual = _unusual(config, bits=4, w_bit=4, version="gemm", format="gemm", zero_point=True)
    return unusual or Scheme("awq", (1, group) if group > 0 else None)


def _fp8(config: Json) -> Scheme | str:
    block = config.get("weight_block_size")
    return _unusual(config, fmt="e4m3") or Scheme("fp8", tuple(block) if block else None)


def _compressed_tensors(config: Json) -> Scheme | str:
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse or rotated weights"
    schemes = set()
    for weights in filter(None, (group.get("weights") for group in config.get("config_groups", {}).values())):
        if unusual := _unusual(weights, type="float", num_bits=8, symmetric=True):
            return unusual
        if weights.get("strategy") not in ("tensor", "channel", "block"):
            return f"strategy {weights.get('strategy')}"
        schemes.add(Scheme("fp8", tuple(weights["block_structure"]) if weights["strategy"] == "block" else None))
    return schemes.pop() if len(schemes) == 1 else f"{len(schemes)} kinds of weights"


_READERS = {"awq": _awq, "fp8": _fp8, "fbgemm_fp8": _fp8, "compressed-tensors": _compressed_tensors}
