"""Runs one model's errands, for as long as its plans want them."""

import asyncio
import logging
import time
from collections.abc import Callable

import grpc

from chiasm.checks.run import run_check
from chiasm.cluster.kube import Kube
from chiasm.cluster.status import Description
from chiasm.errors import ChiasmError, UnavailableError
from chiasm.http_client import HttpClient
from chiasm.net.replica_pool import PROBE_TIMEOUT
from chiasm.net.rpc import dial
from chiasm.net.tls import Identity
from chiasm.settings import OperatorSettings
from chiasm.v1 import decoder_pb2 as wire
from chiasm.v1.decoder_pb2_grpc import DecoderStub
from chiasm_operator.controller.hub import look_up
from chiasm_operator.plan.tasks import Describe, Errand, Failure, LookUp, Outcome

log = logging.getLogger(__name__)

_SETTLING_SECONDS = 10  # a pod is ready a moment before the gateway and the decoders have found it
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30


class Runner:
    def __init__(self, kube: Kube, settings: OperatorSettings, wake: Callable[[], None]) -> None:
        self.outcomes: dict[Errand, Outcome] = {}
        self._kube = kube
        self._settings = settings
        self._wake = wake
        self._tasks: dict[Errand, asyncio.Task[None]] = {}

    def want(self, errands: list[Errand]) -> None:
        for errand in self._tasks.keys() - set(errands):
            self._tasks.pop(errand).cancel()
            self.outcomes.pop(errand, None)
        for errand in set(errands) - self._tasks.keys():
            self._tasks[errand] = asyncio.create_task(self._persist(errand))

    async def _persist(self, errand: Errand) -> None:
        started = time.monotonic()
        while True:
            try:
                self._report(errand, await self._run(errand))
                return
            except Exception as error:
                if not isinstance(error, ChiasmError):
                    log.exception("An errand of revision %s failed", errand.revision)
                if not isinstance(error, UnavailableError) or time.monotonic() - started > _SETTLING_SECONDS:
                    self._report(errand, Failure(str(error) or type(error).__name__))
            await asyncio.sleep(min(_FIRST_DELAY + (time.monotonic() - started) / 5, _LONGEST_DELAY))

    def _report(self, errand: Errand, outcome: Outcome) -> None:
        self.outcomes[errand] = outcome
        self._wake()

    async def _run(self, errand: Errand) -> Outcome:
        if isinstance(errand, LookUp):
            return await look_up(self._kube, errand.namespace, errand.spec)
        if isinstance(errand, Describe):
            return await _describe(errand.address, self._settings.tls_dir)
        async with HttpClient.connect(
            self._settings.gateway_url, self._settings.api_key, errand.model, errand.revision
        ) as api:
            return {check.key: await run_check(api, check, errand.baseline.get(check.key)) for check in errand.checks}


async def _describe(address: str, tls_dir: str | None) -> Description:
    async with dial(address, Identity.find(tls_dir)) as channel:
        try:
            said = await DecoderStub(channel).Describe(wire.DecoderDescribeRequest(), timeout=PROBE_TIMEOUT)  # type: ignore[misc]
        except grpc.RpcError as error:
            problem = f"The operator cannot reach the decoder at {address} ({error.code().name})."
            raise UnavailableError(problem) from error
    return Description(
        max_model_len=said.max_model_len,
        media_limits=dict(said.media_limits),
        reasoning_parser=said.output_format.reasoning.name or None,
        tool_call_parser=said.output_format.tool_syntax or None,
        dtype=said.dtype,
        system_fingerprint=said.system_fingerprint,
    )
