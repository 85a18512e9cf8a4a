"""Offers SmolVLM text requests at the rate that it can serve, and at ten times that."""

import argparse
import asyncio
import random
import time

import numpy as np

from benchmarks.side_by_side.run import Table, chiasm
from chiasm.api import Api, text_part
from chiasm.capacity import OVERLOADED
from chiasm.errors import UnavailableError
from chiasm_cli import workload
from chiasm_cli.bench import Bench
from chiasm_cli.commands import BenchSettings

_STREAMS, _QUEUE, _TOKENS = 16, 4, 128


async def _offer(bench: Bench, rate: float, seconds: float) -> list[str]:
    served: list[tuple[float, float]] = []
    refused: list[float] = []

    async def ask() -> None:
        times = [time.perf_counter()]
        try:
            await bench.ask([text_part(workload.story_prompt())], _TOKENS, times)
            served.append((times[1] - times[0], times[-1] - times[0]))
        except UnavailableError as error:
            if error.code != OVERLOADED:
                raise
            refused.append(time.perf_counter() - times[0])

    dice, started, due = random.Random(0), time.perf_counter(), 0.0
    async with asyncio.TaskGroup() as tasks:
        while (due := due + dice.expovariate(rate)) < seconds:
            await asyncio.sleep(started + due - time.perf_counter())
            tasks.create_task(ask())
    spans = [*zip(*served, strict=True), refused]
    return [
        f"{rate:.1f}",
        f"{len(served) / (time.perf_counter() - started):.1f}",
        *("{:.3f} and {:.3f} s".format(*np.percentile(each, [50, 99])) if each else "" for each in spans),
    ]


async def _measure(seconds: float) -> Table:
    with chiasm("", "serve", f"--max-num-seqs={_STREAMS}", f"--max-queued-requests={_QUEUE}") as server:
        async with Api.connect(server.url, None, None) as api:
            await (bench := Bench(api, BenchSettings(tokens=_TOKENS))).warm_up()
            capacity = max([await bench.throughput(_STREAMS) for _ in range(3)]) / _TOKENS
            rows = [await _offer(bench, factor * capacity, seconds) for factor in (1, 10)]
    return Table(["Requests/s offered", "Served", "First token", "Whole answer", "A refusal"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="For each rate.")
    print(asyncio.run(_measure(parser.parse_args().seconds)))
