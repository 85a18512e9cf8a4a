"""Chiasm's defaults beside transformers' `generate` at its best dtype, in one run.

The two take turns round by round, so a machine whose speed drifts treats them alike.
"""

import argparse
import asyncio
import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from chiasm.api import Api
from chiasm.checkpoint import Checkpoint
from chiasm.machine import GIB, free_ports
from chiasm.settings import DEFAULT_MODEL
from chiasm_cli import workload
from chiasm_cli.bench import MEASURES, Bench, summarize
from chiasm_cli.commands import BenchSettings


class Generate:
    """transformers, with the faster of float32 and bfloat16 found for each measure by a short trial."""

    def __init__(self, folder: Path, settings: BenchSettings) -> None:
        self._settings = settings
        self._processor: Any = AutoProcessor.from_pretrained(folder)
        self._processor.tokenizer.padding_side = "left"
        self._models = [
            AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
            for dtype in (torch.float32, torch.bfloat16)
        ]
        self.best = {
            "one_stream_tokens_per_second": self._fastest(self._stories(1), 16),
            "many_streams_tokens_per_second": self._fastest(self._stories(settings.streams), 32),
            "cold_image_seconds": self._fastest(self._question(Image.new("RGB", (64, 64)), split=False), 1),
        }

    def round(self, picture: Image.Image) -> dict[str, float]:
        (one, one_model), (many, many_model), (cold, cold_model) = self.best.items()
        tokens, streams, file = self._settings.tokens, self._settings.streams, workload.unseen_png(picture)
        started = time.perf_counter()
        self._time(cold_model, self._question(Image.open(io.BytesIO(file)), split=True), 1)
        return {
            cold: time.perf_counter() - started,
            one: tokens / self._time(one_model, self._stories(1), tokens),
            many: streams * tokens / self._time(many_model, self._stories(streams), tokens),
        }

    def _fastest(self, inputs: Any, tokens: int) -> Any:
        return min(self._models, key=lambda model: min(self._time(model, inputs, tokens) for _ in range(2)))

    def _time(self, model: Any, inputs: Any, tokens: int) -> float:
        started = time.perf_counter()
        model.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        return time.perf_counter() - started

    def _stories(self, count: int) -> Any:
        prompts = [self._render([{"type": "text", "text": workload.story_prompt()}]) for _ in range(count)]
        return self._processor(text=prompts, padding=True, return_tensors="pt")

    def _question(self, image: Image.Image, split: bool) -> Any:
        prompt = self._render([{"type": "image"}, {"type": "text", "text": workload.QUESTION}])
        return self._processor(text=prompt, images=[image], do_image_splitting=split, return_tensors="pt")

    def _render(self, content: list[dict[str, str]]) -> Any:
        return self._processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)


@contextmanager
def serving(port: int, kernel_cache: str, label: str) -> Iterator[psutil.Process]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "chiasm_cli", "serve", f"--port={port}"]
    environment = os.environ | {"NUMBA_CACHE_DIR": kernel_cache}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            if not any(b"is ready" in line for line in server.stdout or ()):
                sys.exit("chiasm serve did not start. Run it by hand to see why.")
            process = psutil.Process(server.pid)
            print(f"{label}: ready in {time.perf_counter() - started:.1f} s, with {memory(process)}", flush=True)
            yield process
        finally:
            server.terminate()


def memory(server: psutil.Process) -> str:
    return f"{sum(each.memory_full_info().pss for each in [server, *server.children()]) / GIB:.2f} GiB (PSS)"


async def compare(settings: BenchSettings, folder: Path) -> None:
    picture, peer = workload.load_picture(settings.image), Generate(folder, settings)
    our_rounds, their_rounds = [], []
    async with Api.connect(settings.url, settings.api_key, settings.model) as api:
        bench = Bench(api, settings)
        await bench.warm_up()
        for _ in range(settings.rounds):
            our_rounds.append(await bench.image_round(picture) | await bench.text_round())
            their_rounds.append(peer.round(picture))

    theirs = summarize(their_rounds)
    print("\n| Measure | Chiasm | transformers | Chiasm is faster by |\n|---|---|---|---|")
    for name, value in summarize(our_rounds).items():
        label, unit, _ = MEASURES[name]
        comparison = "|"
        if name in theirs:
            ratio = theirs[name] / value if unit == "s" else value / theirs[name]
            dtype = str(peer.best[name].dtype).removeprefix("torch.")
            comparison = f"{theirs[name]:.3g} {unit} ({dtype}) | {ratio:.2f}x"
        print(f"| {label.format(streams=settings.streams)} | {value:.3g} {unit} | {comparison} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    [port] = free_ports(1)
    settings = BenchSettings(url=f"http://127.0.0.1:{port}", **vars(parser.parse_args()))
    folder = Checkpoint.open(DEFAULT_MODEL).folder
    with tempfile.TemporaryDirectory() as kernel_cache:
        with serving(port, kernel_cache, "First start, which compiles the kernels"):
            pass
        with serving(port, kernel_cache, "A later start") as server:
            asyncio.run(compare(settings, folder))
            print(f"\nMemory afterwards: {memory(server)}")


if __name__ == "__main__":
    main()
