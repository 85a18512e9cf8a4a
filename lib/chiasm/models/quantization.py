"""Reads a checkpoint's quantization_config. Only weights are quantized, never activations or the KV cache."""

from typing import NamedTuple

from chiasm.documents import Json
from chiasm.errors import StartupError


class Scheme(NamedTuple):
    """How a checkpoint's weights are quantized."""

    name: str = "none"  # "none", "awq" or "fp8"
    block: tuple[int, int] | None = None  # the rows and columns that share one scale; None means whole rows


def read_scheme(model: str, config: Json) -> Scheme:
    """Returns the scheme that a quantization_config describes, or raises a StartupError if it is unsupported."""
    method = str(config.get("quant_method", "an unnamed scheme")).lower()
    scheme = _READERS[method](config) if method in _READERS else ""
    if isinstance(scheme, str):
        detail = f" ({scheme})" if scheme else ""
        raise StartupError(
            f"{model} is quantized with {method}{detail}, which Chiasm does not support. "
            "It supports 4-bit AWQ in the gemm format, and FP8."
        )
    return scheme


def _unsupported_values(config: Json, **supported: object) -> str:
    """Describes the config's values that differ from the supported ones. A missing key counts as supported."""
    differences = []
    for key, expected in supported.items():
        found = str(config.get(key, expected)).lower()
        if found != str(expected).lower():
            differences.append(f"{key} {found}")
    return ", ".join(differences)


def _awq(config: Json) -> Scheme | str:
    group = int(config.get("group_size") or config.get("q_group_size") or 128)
    unsupported = _unsupported_values(config, bits=4, w_bit=4, version="gemm", format="gemm", zero_point=True)
    return unsupported or Scheme("awq", (1, group) if group > 0 else None)


def _fp8(config: Json) -> Scheme | str:
    block = config.get("weight_block_size")
    return _unsupported_values(config, fmt="e4m3") or Scheme("fp8", tuple(block) if block else None)


def _compressed_tensors(config: Json) -> Scheme | str:
    if config.get("transform_config") or (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        return "sparse or rotated weights"
    schemes = set()
    for weights in filter(None, (group.get("weights") for group in config.get("config_groups", {}).values())):
        if unsupported := _unsupported_values(weights, type="float", num_bits=8, symmetric=True):
            return unsupported
        if weights.get("strategy") not in ("tensor", "channel", "block"):
            return f"strategy {weights.get('strategy')}"
        schemes.add(Scheme("fp8", tuple(weights["block_structure"]) if weights["strategy"] == "block" else None))
    return schemes.pop() if len(schemes) == 1 else f"{len(schemes)} kinds of weights"


# By quant_method. Each returns the scheme, or else a description of what is unsupported.
_READERS = {"awq": _awq, "fp8": _fp8, "fbgemm_fp8": _fp8, "compressed-tensors": _compressed_tensors}
