"""Quantizes a tiny checkpoint's projections in the same formats as each scheme's own tools write."""

import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support import tiny

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # AutoAWQ's order of the eight outputs in an int32


def awq(weight, group=16):
    """Returns the AWQ tensors for a weight, and the weight that they dequantize to."""

    def words(codes):
        nibbles = codes.T.numpy().astype(np.uint32).reshape(codes.shape[1], -1, 8)[..., AWQ_ORDER]
        return torch.from_numpy(sum(nibbles[..., i] << np.uint32(4 * i) for i in range(8)).view(np.int32))

    groups = weight.unflatten(1, (-1, group))
    scales = ((groups.amax(2, True) - groups.amin(2, True)) / 15).half().float()
    zeros = (-groups.amin(2, True) / scales).round().clamp(0, 15)
    codes = ((groups / scales).round() + zeros).clamp(0, 15)
    tensors = {"qweight": words(codes.flatten(1)), "qzeros": words(zeros[..., 0]), "scales": scales[..., 0].T.half()}
    return tensors, ((codes - zeros) * scales).flatten(1)


def fp8(name, block=None, by_row=False):
    """Returns a function like `awq` for FP8, with scales called `name`: per block, per row or else per tensor."""

    def quantize(weight):
        if block:
            scales = torch.rand(-(-weight.shape[0] // block[0]), -(-weight.shape[1] // block[1])) * 0.1 + 0.01
            full_scales = torch.kron(scales, torch.ones(block))[: weight.shape[0], : weight.shape[1]]
        else:
            full_scales = scales = (weight.abs().amax(1, True) if by_row else weight.abs().max()) / 448
        codes = (weight / full_scales).to(torch.float8_e4m3fn)
        return {"weight": codes, name: scales, "input_scale": torch.ones(())}, codes.float() * full_scales

    return quantize


def compressed(**weights):
    """Returns a compressed-tensors quantization_config: FP8, unless `weights` says otherwise."""
    groups = {"group_0": {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


FORMATS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM", "zero_point": True}),
    "fp8 in blocks": (fp8("weight_scale_inv", (16, 32)), {"quant_method": "fp8", "weight_block_size": [16, 32]}),
    "fp8 by tensor": (fp8("weight_scale"), {"quant_method": "fp8", "activation_scheme": "static"}),
    "compressed by row": (fp8("weight_scale", by_row=True), compressed(strategy="channel")),
    "compressed in blocks": (fp8("weight_scale", (8, 16)), compressed(strategy="block", block_structure=[8, 16])),
}


def save_pair(folder, format_name, model_type="qwen2", **changes):
    """Saves a quantized checkpoint and one with the same weights dequantized, and returns both folders."""
    torch.manual_seed(0)
    quantize, config = FORMATS[format_name]
    dequantized = tiny.save_text_model(folder / "wide", model_type, **{"intermediate_size": 96} | changes)
    quantized, weights, packed = (
        shutil.copytree(dequantized, folder / "small"),
        load_file(dequantized / "model.safetensors"),
        {},
    )
    for name in list(weights):
        tensors = {name.rpartition(".")[2]: weights[name]}
        if "proj" in name and name.endswith("weight"):
            tensors, weights[name] = quantize(weights[name])
        packed |= {f"{name.rpartition('.')[0]}.{part}": tensor.contiguous() for part, tensor in tensors.items()}
    save_file(weights, dequantized / "model.safetensors")
    save_file(packed, quantized / "model.safetensors")
    tiny.edit_json(quantized / "config.json", quantization_config=config)
    return quantized, dequantized
