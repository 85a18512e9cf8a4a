"""A tensor-parallel group. The decoder's process is rank 0, and starts this module for each other rank.

Only rank 0 schedules and samples. It sends each step to the others over a socket, and all run it in step. A rank that
dies or fails leaves the others waiting in a collective, so any such loss ends them all.
"""

import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import NoReturn

import torch
from torch import Tensor, distributed

from chiasm.errors import StartupError
from chiasm.models.checkpoint import Checkpoint
from chiasm.settings import DecoderSettings
from chiasm.system.cpu_share import SEAT_VARIABLE, CoreShare
from chiasm.system.resources import usable_cores
from chiasm.telemetry.logs import set_up_logging
from chiasm_decoder.engine.kv_cache_size import KvCacheSize
from chiasm_decoder.engine.model_runner import FutureTokens, ModelRunner
from chiasm_decoder.model.config import read_config
from chiasm_decoder.model.language_model import LanguageModel, ModelInput
from chiasm_kernels.select import free_memory, prepare_kernels
from chiasm_kernels.shard import Shard

log = logging.getLogger(__name__)


class TPWorkers:
    """The ranks beyond the first. They load their shards while rank 0 loads its own."""

    def __init__(self, settings: DecoderSettings, checkpoint: Checkpoint) -> None:
        size, self._connections = settings.tensor_parallel_size, list[Connection]()
        if size > 1:
            os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // size)))
        environment = {name: value for name, value in os.environ.items() if name != SEAT_VARIABLE}
        for rank in range(1, size):
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                # In a session of its own, so that Ctrl-C lets rank 0 drain first.
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=environment, start_new_session=True
                )
            threading.Thread(target=_end_with, args=(process, rank), daemon=True).start()
            self._connections.append(Connection(ours.detach()))
            self._connections[-1].send((settings, checkpoint.name, checkpoint.folder, Shard(rank, size)))

    def wait_until_loaded(self) -> list[int]:
        """Each one's free memory."""
        try:
            reports = [connection.recv() for connection in self._connections]
        except (EOFError, ConnectionError) as error:
            raise StartupError("A rank ended while it was loading, as happens when memory runs out.") from error
        for report in reports:
            if isinstance(report, StartupError):
                raise report
        return reports

    def begin(self, model: LanguageModel, settings: DecoderSettings, budget: KvCacheSize) -> ModelRunner:
        if not self._connections:
            return ModelRunner(model, settings, budget, on_gpu=model.kernels.device.type == "cuda")
        with tempfile.TemporaryDirectory() as folder:
            self.send((budget, f"{folder}/meeting"))
            join_group(model.shard, model.kernels.device, f"{folder}/meeting")
        return _Leader(model, settings, budget, self)

    def send(self, message: object) -> None:
        for connection in self._connections:
            connection.send(message)


class _Leader(ModelRunner):
    def __init__(
        self, model: LanguageModel, settings: DecoderSettings, budget: KvCacheSize, followers: TPWorkers
    ) -> None:
        super().__init__(model, settings, budget, on_gpu=model.kernels.device.type == "cuda")
        self._followers = followers

    def forward(self, step: ModelInput, late: FutureTokens | None, between_layers: Callable[[], None]) -> Tensor:
        # The ranks' embeddings are summed, so the others put zeros where this one puts a picture.
        blank = replace(step, embeddings=[(first, torch.zeros(len(rows), 1)) for first, rows in step.embeddings])
        try:
            self._followers.send(blank.converted(Tensor.numpy))
            return super().forward(step, late, between_layers)
        except Exception:
            log.critical("A step failed, so the whole group ends", exc_info=True)
            os._exit(1)


def join_group(shard: Shard, device: torch.device, rendezvous_file: str) -> None:
    for library in ("GLOO", "NCCL"):  # the ranks share one machine, and nobody else has business on their ports
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo",
        f"file://{rendezvous_file}",
        timedelta(days=1),  # --stuck-timeout decides
        shard.size,
        shard.rank,
    )
    shard.sum(torch.zeros(1, device=device)).item()  # after which no rank needs the file


def _end_with(process: "subprocess.Popen[bytes]", rank: int) -> NoReturn:
    log.critical("Rank %d ended with the status %d, so the whole group ends", rank, process.wait())
    os._exit(1)


def _end_with_first_rank() -> NoReturn:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


@torch.inference_mode()
def _follow(connection: Connection) -> NoReturn:
    threading.Thread(target=_end_with_first_rank, daemon=True).start()
    settings, name, folder, shard = connection.recv()
    set_up_logging(f"decoder-rank-{shard.rank}", settings.log_format)
    try:
        checkpoint = Checkpoint(name, folder, settings.load_format == "dummy")
        kernels = prepare_kernels(checkpoint, settings, language=True, shard=shard)
        model = LanguageModel(checkpoint, read_config(checkpoint), kernels, shard)
        connection.send(free_memory(kernels.device))
    except StartupError as error:
        connection.send(StartupError(f"Rank {shard.rank}: {error}"))
    budget, rendezvous_file = connection.recv()
    join_group(shard, kernels.device, rendezvous_file)
    runner = ModelRunner(model, settings, budget, on_gpu=kernels.device.type == "cuda")
    cores = CoreShare.join(torch.set_num_threads)
    runner.warm_up(cores.rebalance)
    while True:
        runner.forward(connection.recv().converted(torch.from_numpy), None, cores.rebalance)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _follow(Connection(int(sys.argv[1])))
