"""Measures how well rollout checks tell harmless changes from harmful ones, on the real SmolVLM.

Each change is served by `chiasm serve`, and compared with a record taken at float32.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from chiasm.checks.results import Result
from chiasm.checks.run import run_check
from chiasm.checks.suite import DEFAULT_TOLERANCE, Check, built_in_checks
from chiasm.checks.verdict import judge, largest_shift
from chiasm.http_client import HttpClient, media_part, text_part
from chiasm.models.checkpoint import Checkpoint
from chiasm.settings import DEFAULT_MODEL
from chiasm.system.resources import free_ports

Edit = Callable[[Path], None]


class Change(NamedTuple):
    name: str
    is_harmful: bool
    flags: tuple[str, ...] = ()
    edit: Edit | None = None  # applied to a copy of the checkpoint
    under_load: bool = False


def rewritten(file: Path, content: bytes) -> None:
    file.unlink()  # it is a symlink to the original, which must not be overwritten
    file.write_bytes(content)


def replacing(file_name: str, old: str, new: str) -> Edit:
    def edit(folder: Path) -> None:
        text = (folder / file_name).read_text()
        if old not in text:
            raise ValueError(f"{file_name} has no {old}")
        rewritten(folder / file_name, text.replace(old, new).encode())

    return edit


def changing_weights(part: str, change: Callable[[torch.Tensor], torch.Tensor]) -> Edit:
    def edit(folder: Path) -> None:
        torch.manual_seed(0)
        weights = load_file(file := folder / "model.safetensors")
        chosen = [name for name, each in weights.items() if part in name and each.ndim == 2]
        weights |= {name: change(weights[name].float()).to(weights[name].dtype) for name in chosen}
        file.unlink()
        save_file(weights, file)

    return edit


def noise(share: float) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda weight: weight + share * weight.std() * torch.randn_like(weight)


def later_weights(folder: Path) -> None:
    later = Checkpoint.open("HuggingFaceTB/SmolVLM2-256M-Video-Instruct").folder
    rewritten(folder / "model.safetensors", (later / "model.safetensors").read_bytes())


BFLOAT16, CHUNKED = "--dtype=bfloat16", "--max-num-batched-tokens=23"
CHANGES = [
    Change("Batched with 8 other streams", False, ("--max-num-seqs=16",), under_load=True),
    Change("Prefill chunks of 23 tokens, KV blocks of 32", False, (CHUNKED, "--block-size=32")),
    Change("bfloat16", False, (BFLOAT16,)),
    Change("bfloat16, chunked and batched", False, (BFLOAT16, CHUNKED), under_load=True),
    Change("int8", True, (BFLOAT16, "--quantization=int8")),
    Change("Images moved before the text", True, ("--media-placement=first",)),
    Change("Fewer tiles", True, ("--max-tiles=2",)),
    Change("One character of the template", True, edit=replacing("chat_template.json", "Assistant:", "Assistant: ")),
    Change("SmolVLM2's weights", True, edit=later_weights),
    Change(
        "RoPE base 10,000 instead of 100,000",
        True,
        edit=replacing("config.json", '"rope_theta": 100000', '"rope_theta": 10000'),
    ),
    Change("One layer's MLP zeroed", True, edit=changing_weights("text_model.layers.15.mlp.down", torch.zeros_like)),
    Change("5% noise in the language model", True, edit=changing_weights("text_model.layers", noise(0.05))),
    Change("1% noise in the language model", True, edit=changing_weights("text_model.layers", noise(0.01))),
    Change("5% noise in the vision encoder", True, edit=changing_weights("vision_model.encoder", noise(0.05))),
    Change("Pixels normalized with 0.4 instead of 0.5", True, edit=replacing("preprocessor_config.json", "0.5", "0.4")),
    Change(
        "Bilinear resizing instead of Lanczos",
        True,
        edit=replacing("preprocessor_config.json", '"resample": 1', '"resample": 2'),
    ),
]


def copy_checkpoint(folder: Path, edit: Edit | None) -> None:
    for file in Checkpoint.open(DEFAULT_MODEL).folder.iterdir():
        (folder / file.name).symlink_to(file)
    if edit:
        edit(folder)


@asynccontextmanager
async def serving(change: Change) -> AsyncIterator[HttpClient]:
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        copy_checkpoint(Path(folder), change.edit)
        flags = [f"--port={port}", "--dtype=float32", "--max-tiles=5", *change.flags]
        server = await asyncio.create_subprocess_exec(
            sys.executable,
            "-m",
            "chiasm_cli",
            "serve",
            folder,
            *flags,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            if not server.stdout or not await server.stdout.readuntil(b"is ready on"):
                raise RuntimeError("The server did not start")
            async with HttpClient.connect(f"http://127.0.0.1:{port}", None, None) as api:
                yield api
        finally:
            server.terminate()
            await server.wait()


async def run_checks(change: Change, checks: list[Check], baseline: Mapping[str, Result]) -> dict[str, Result]:
    async def keep_busy(api: HttpClient, number: int) -> None:
        while True:
            messages = [{"role": "user", "content": f"Tell story number {number}."}]
            await api.post("/v1/chat/completions", {"messages": messages, "max_tokens": 100, "ignore_eos": True})

    async with serving(change) as api:
        load = [asyncio.create_task(keep_busy(api, number)) for number in range(8 if change.under_load else 0)]
        results = {check.key: await run_check(api, check, baseline.get(check.key)) for check in checks}
        for task in load:
            task.cancel()
        return results


def photo_check(path: Path) -> Check:
    content = [media_part(path.read_bytes(), path.name, low_detail=True), text_part("Describe this picture.")]
    return Check(name=path.name, messages=[{"role": "user", "content": content}], max_tokens=48)


def summary(checks: list[Check], baseline: Mapping[str, Result], results: Mapping[str, Result]) -> str:
    pairs = [(baseline[check.key], results[check.key]) for check in checks]
    is_held = any(judge(check, results[check.key], baseline[check.key], DEFAULT_TOLERANCE) for check in checks)
    if any(before.prompt_fingerprint != after.prompt_fingerprint for before, after in pairs):
        return f"prompt differs, {'held' if is_held else 'passed'}"
    return f"{max(largest_shift(*pair)[0] for pair in pairs):.3f}, {'held' if is_held else 'passed'}"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, help="Each becomes a check beside the built-in ones.")
    parser.add_argument("--output", type=Path, help="A file that gets every result as JSON.")
    arguments = parser.parse_args()
    built_in = list(built_in_checks())
    checks = built_in + [photo_check(path) for path in arguments.photos]
    baseline = await run_checks(Change("float32", False), checks, {})
    everything = {"float32": baseline}
    print("| Change | Harmful | Built-in checks | With the photos | Same answers |\n|---|---|---|---|---|")
    for change in CHANGES:
        results = everything[change.name] = await run_checks(change, checks, baseline)
        same = sum(results[key].token_ids == baseline[key].token_ids for key in baseline)
        verdicts = " | ".join(summary(each, baseline, results) for each in (built_in, checks))
        print(
            f"| {change.name} | {'yes' if change.is_harmful else 'no'} | {verdicts} | {same} of {len(checks)} |",
            flush=True,
        )
        if arguments.output:
            dumped = {name: [each.to_json() for each in found.values()] for name, found in everything.items()}
            arguments.output.write_text(json.dumps(dumped))


if __name__ == "__main__":
    asyncio.run(main())
