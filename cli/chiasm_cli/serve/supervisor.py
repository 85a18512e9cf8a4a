"""`chiasm serve`: runs the gateway, decoders and encoders as separate processes on one machine."""

import asyncio
import json
import logging
import shlex
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp

from chiasm.documents import Json
from chiasm.models.checkpoint import Checkpoint
from chiasm.settings import API_KEY_VARIABLE, DecoderSettings, EncoderSettings, GatewaySettings, Listener, ServeSettings
from chiasm.system import resources
from chiasm_cli.serve.replica import BusyFlag, Replica, child_settings, next_metrics_port, run_until_stopped

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"


async def run(settings: ServeSettings) -> None:
    started = time.monotonic()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a download blocks the event loop
    checkpoint = Checkpoint.open(settings.model, settings.revision, settings.load_format)
    encoders = settings.encoders if settings.media_limits(checkpoint.family) else 0
    _require_memory(settings, checkpoint, encoders)

    with tempfile.TemporaryFile() as busy_flags:
        busy_flags.truncate(encoders + settings.decoders + 1)
        replicas = _plan_replicas(settings, checkpoint, encoders, busy_flags.fileno())
        announcing = asyncio.create_task(_announce(settings, replicas, encoders > 0, started))
        try:
            gateway, *model_replicas = replicas
            groups = [model_replicas[:encoders], model_replicas[encoders:], [gateway]]
            # On a GPU the encoders load first, so that the KV cache is sized from the memory that they leave.
            await run_until_stopped(groups, start_in_order=_has_gpu(settings))
        finally:
            announcing.cancel()


def _has_gpu(settings: ServeSettings) -> bool:
    """Returns whether the model will run on a GPU, without importing torch."""
    return settings.device != "cpu" and Path("/dev/nvidiactl").exists()


def _require_memory(settings: ServeSettings, checkpoint: Checkpoint, encoders: int) -> None:
    """Checks that all the replicas fit in memory together.

    Each service checks its own needs too, but when they start at the same time they all count the same free memory.
    """
    needed = resources.RUNTIME_BYTES * (settings.decoders * settings.tensor_parallel_size + encoders)
    if not _has_gpu(settings):
        needed += settings.decoders * checkpoint.weight_bytes(language=True, dtype=settings.weight_type)
        needed += encoders * checkpoint.weight_bytes(language=False, dtype=settings.weight_type)
    remedy = "Free some, or use a smaller model or fewer --decoders and --encoders."
    resources.require_memory(needed, resources.free_memory(), settings.model, remedy)


def _plan_replicas(settings: ServeSettings, checkpoint: Checkpoint, encoders: int, busy_flags: int) -> list[Replica]:
    """Returns the gateway, then the encoders, then the decoders. `busy_flags` is the shared file's descriptor."""
    ports = resources.free_ports(encoders + settings.decoders)
    addresses = [resources.join_address(_LOOPBACK, port) for port in ports]
    # Children get the resolved directory, so that a replica that restarts much later still loads the same files.
    shared: Json = {"model": str(checkpoint.folder), "revision": None, "host": _LOOPBACK, "shutdown_delay": 0}
    names = settings.served_model_name or [settings.model]

    gateway = child_settings(settings, GatewaySettings, decoder_address=addresses[encoders:])
    replicas = [Replica("gateway", "gateway", gateway, BusyFlag(busy_flags, len(ports)))]
    for worker_index, port in enumerate(ports):
        own: Listener
        shared["metrics_port"] = next_metrics_port(settings, 1 + worker_index)
        if worker_index < encoders:
            role, number = "encoder", worker_index + 1
            own = child_settings(settings, EncoderSettings, port=port, **shared)
        else:
            role, number = "decoder", worker_index - encoders + 1
            peers = {"encoder_address": addresses[:encoders]} if encoders else {}
            own = child_settings(settings, DecoderSettings, port=port, served_model_name=names, **shared, **peers)
        replicas.append(Replica(role, f"{role}-{number}", own, BusyFlag(busy_flags, worker_index)))
    return replicas


async def _announce(settings: ServeSettings, replicas: list[Replica], takes_images: bool, started: float) -> None:
    """Waits until the server can answer, then prints its URL and example requests."""
    url = "http://" + resources.join_address(resources.reachable_host(settings.host), settings.port)
    for replica in replicas:
        await replica.was_ready.wait()
    async with aiohttp.ClientSession() as session:
        while not await _is_healthy(session, url):  # noqa: ASYNC110 (another process's state)
            await asyncio.sleep(0.05)

    model = (settings.served_model_name or [settings.model])[0]
    body = {"model": model, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    print(f"\n{settings.model} is ready on {url} after {time.monotonic() - started:.1f} s. Try:\n")
    print(f"  curl {shlex.quote(url + '/v1/chat/completions')} -H 'Content-Type: application/json' \\")
    if settings.api_key:
        print(f'    -H "Authorization: Bearer ${API_KEY_VARIABLE}" \\')
    print(f"    -d {shlex.quote(json.dumps(body | {'max_tokens': 64}))}")
    if takes_images:
        print(f'\n  chiasm chat --url {shlex.quote(url)} --image photo.jpg "What is in this photo?"')
    print(f"\nOr open {url} in a browser.\n", flush=True)


async def _is_healthy(session: aiohttp.ClientSession, url: str) -> bool:
    with suppress(aiohttp.ClientError):
        async with session.get(f"{url}/health") as response:
            return response.ok
    return False
