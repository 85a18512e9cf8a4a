"""InternVL2.5-8B at its real size with random weights, beside transformers and the limits of the same GPU."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.side_by_side import internvl
from benchmarks.side_by_side.run import Table, chiasm
from chiasm.documents import Json
from chiasm.http_client import HttpClient, media_part, text_part
from chiasm.models.checkpoint import Checkpoint
from chiasm.settings import ModelOptions
from chiasm_cli.clients import bench_workload
from chiasm_cli.clients.bench import Bench
from chiasm_cli.commands import BenchSettings
from chiasm_decoder.engine.input_builder import build_input
from chiasm_decoder.engine.scheduler import Chunk
from chiasm_decoder.engine.sequence import Sequence
from chiasm_decoder.model.config import read_config
from chiasm_decoder.model.language_model import LanguageModel
from chiasm_decoder.request import Prompt, Request, SamplingParams
from chiasm_encoder.families import load_vision_model
from chiasm_kernels.select import select_kernels
from chiasm_kernels.transfers import require_working

_TILES, _PATCHES, _STREAMS = 13, 1025, 64
_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Size:
    text: tuple[int, ...]  # layers, width, heads, KV heads, MLP and vocabulary; InternLM2 computes as Llama does
    tower: tuple[int, ...]  # layers, width, heads and MLP
    tokens: int  # of each stream
    side: int  # of the product that shows the device's limit


_REAL = Size((32, 4096, 32, 8, 14336, 92553), (24, 1024, 16, 4096), 256, 8192)
_TINY = Size((1, 32, 2, 1, 32, 272), (1, 16, 1, 16), 2, 256)


def _seconds(work: Callable[[], object], repeats: int) -> float:
    """The median, after one run to warm up."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        require_working(_DEVICE)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def _limits(side: int) -> tuple[float, float]:
    """Bytes a second, and bfloat16 operations a second."""
    square = torch.randn(side, side, dtype=torch.bfloat16, device=_DEVICE)
    data = torch.ones(16 * side, side, device=_DEVICE)
    ten_products = _seconds(lambda: [square @ square.T for _ in range(10)], 5)
    return data.nbytes / _seconds(data.sum, 10), 20 * side**3 / ten_products


@torch.inference_mode()
def _phases(folder: str, tokens: int, repeats: int) -> tuple[float, float]:
    """Seconds for the tower on one picture's tiles, and for its prompt, in this process."""
    checkpoint, kernels = (
        Checkpoint.open(folder, load_format="dummy"),
        select_kernels(ModelOptions(dtype="bfloat16"), None),
    )
    tower, tiles = load_vision_model(checkpoint, kernels), [np.zeros((1, 448, 448, 3), np.uint8)] * _TILES
    model = LanguageModel(checkpoint, read_config(checkpoint), kernels)
    sequence = Sequence(Request(Prompt([100] * tokens), SamplingParams(1)), 0, 16)
    sequence.blocks = list(range(tokens // 16 + 1))
    model.make_cache(len(sequence.blocks), 16)
    step = build_input([Chunk(sequence, 0, tokens, True)], 16).converted(lambda each: each.to(_DEVICE))
    return (
        _seconds(lambda: tower.embed(tiles, lambda: None), repeats),
        _seconds(lambda: model.forward(step, lambda: None), repeats),
    )


async def _served(folder: str, tokens: int, repeats: int) -> tuple[list[float], Json, Json]:
    """Through HTTP: a cold image's seconds, and the rates of one stream and of many. Then both prompts' usage."""
    picture, rounds = bench_workload.load_picture(None).resize((800, 600)), []
    with chiasm("", "serve", folder, "--load-format=dummy", "--dtype=bfloat16", "--kv-cache-tokens=65536") as server:
        async with HttpClient.connect(server.url, None, None) as api:
            bench = Bench(api, BenchSettings(tokens=tokens))
            for _ in range(repeats + 1):
                image = media_part(bench_workload.unseen_png(picture), "picture.png")
                cold, usage = await bench.first_token([image, text_part(bench_workload.QUESTION)]), bench.last_usage
                rounds.append([cold, await bench.throughput(1), await bench.throughput(_STREAMS)])
    return list(map(statistics.median, zip(*rounds[1:], strict=True))), usage, bench.last_usage


def _transformers(config: transformers.InternVLConfig, usages: list[Json], tokens: int) -> list[float]:
    """The same three figures. All its streams are one batch of equal lengths, which is its best case."""
    with _DEVICE:
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
        for streams, usage in ((1, usages[0]), (_STREAMS, usages[1])):
            internvl.generate_seconds(model, streams, usage, 2)
        rates = [each * tokens / internvl.generate_seconds(model, each, usages[1], tokens) for each in (1, _STREAMS)]
        return [internvl.generate_seconds(model, 1, usages[0], 1), *rates]


def measure(size: Size, repeats: int) -> Table:
    layers, width, heads, kv_heads, mlp, vocabulary = size.text
    names = ("num_hidden_layers", "hidden_size", "num_attention_heads")
    text = dict(zip((*names, "num_key_value_heads", "intermediate_size", "vocab_size"), size.text, strict=True))
    tower = dict(zip((*names, "intermediate_size"), size.tower, strict=True))
    with tempfile.TemporaryDirectory() as folder:
        config = internvl.save_config(
            Path(folder), text | {"model_type": "llama", "max_position_embeddings": 32768}, tower
        )
        ours, *usages = asyncio.run(_served(folder, size.tokens, repeats))
        tower_seconds, prefill_seconds = _phases(folder, prompt := usages[0]["prompt_tokens"], repeats)
    torch.cuda.empty_cache()
    bandwidth, rate = _limits(size.side)
    theirs = _transformers(config, usages, size.tokens)

    weights = layers * width * (2 * width + 2 * kv_heads * width // heads + 3 * mlp)
    prefill = 2 * prompt * (weights + layers * prompt * width) / prefill_seconds
    depth, breadth, _, inner = size.tower
    seeing = 2 * _TILES * _PATCHES * depth * breadth * (4 * breadth + 2 * inner + 2 * _PATCHES) / tower_seconds
    reading = ours[1] * 2 * (weights + vocabulary * width)
    products = f"of {rate / 1e12:.3g} TFLOP/s"
    rows = [
        [
            "One stream (tokens/s)",
            ours[1],
            theirs[1],
            f"{reading / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
            "75%",
        ],
        [f"{_STREAMS} streams (tokens/s)", ours[2], theirs[2], f"{ours[2] / theirs[2]:.2f}x", "3x"],
        [f"Tower, {_TILES} tiles (ms)", tower_seconds * 1e3, "", f"{seeing / rate:.0%} {products}", "50%"],
        [f"Prefill, {prompt} tokens (ms)", prefill_seconds * 1e3, "", f"{prefill / rate:.0%} {products}", "50%"],
        ["Cold image, first token (ms)", ours[0] * 1e3, theirs[0] * 1e3, f"{theirs[0] / ours[0]:.2f}x", "200 ms"],
    ]
    heading = [torch.cuda.get_device_name() if _DEVICE.type == "cuda" else "CPU", "Chiasm", "transformers"]
    cells = [[each if isinstance(each, str) else f"{each:.0f}" for each in row] for row in rows]
    return Table([*heading, "Result", "Target on an H100"], cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="A tiny model, to try this script. It needs no GPU.")
    is_tiny = parser.parse_args().tiny
    if _DEVICE.type != "cuda" and not is_tiny:
        parser.error("torch finds no GPU.")
    print(measure(_TINY, 1) if is_tiny else measure(_REAL, 3))
