"""Runs one model's background tasks, for as long as its plans ask for them."""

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
from chiasm_operator.controller.hub import look_up_commit
from chiasm_operator.plan.tasks import DescribeDecoder, Failure, LookUpCommit, Outcome, Task

log = logging.getLogger(__name__)

# "Unavailable" is not reported for this long: a pod is ready a moment before the gateway and decoders have found it.
_SETTLING_SECONDS = 10
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30


class TaskRunner:
    """Runs tasks until they succeed, keeps the latest outcome of each, and calls `wake` when there is a new one."""

    def __init__(self, kube: Kube, settings: OperatorSettings, wake: Callable[[], None]) -> None:
        self.outcomes: dict[Task, Outcome] = {}
        self._kube = kube
        self._settings = settings
        self._wake = wake
        self._running: dict[Task, asyncio.Task[None]] = {}

    def set_tasks(self, tasks: list[Task]) -> None:
        """Starts the given tasks that are new. Cancels all others, and forgets their outcomes."""
        for task in self._running.keys() - set(tasks):
            self._running.pop(task).cancel()
            self.outcomes.pop(task, None)
        for task in set(tasks) - self._running.keys():
            self._running[task] = asyncio.create_task(self._run_with_retries(task))

    async def _run_with_retries(self, task: Task) -> None:
        started = time.monotonic()
        while True:
            try:
                self._report(task, await self._run(task))
                return
            except Exception as error:
                if not isinstance(error, ChiasmError):
                    log.exception("A background task of revision %s failed", task.revision)
                if not isinstance(error, UnavailableError) or time.monotonic() - started > _SETTLING_SECONDS:
                    self._report(task, Failure(str(error) or type(error).__name__))
            await asyncio.sleep(min(_FIRST_DELAY + (time.monotonic() - started) / 5, _LONGEST_DELAY))

    def _report(self, task: Task, outcome: Outcome) -> None:
        self.outcomes[task] = outcome
        self._wake()

    async def _run(self, task: Task) -> Outcome:
        if isinstance(task, LookUpCommit):
            return await look_up_commit(self._kube, task.namespace, task.spec)
        if isinstance(task, DescribeDecoder):
            return await _describe(task.address, self._settings.tls_dir)
        async with HttpClient.connect(
            self._settings.gateway_url, self._settings.api_key, task.model, task.revision
        ) as api:
            return {check.key: await run_check(api, check, task.baseline.get(check.key)) for check in task.checks}


async def _describe(address: str, tls_dir: str | None) -> Description:
    async with dial(address, Identity.find(tls_dir)) as channel:
        try:
            reply = await DecoderStub(channel).Describe(wire.DecoderDescribeRequest(), timeout=PROBE_TIMEOUT)  # type: ignore[misc]
        except grpc.RpcError as error:
            problem = f"The operator cannot reach the decoder at {address} ({error.code().name})."
            raise UnavailableError(problem) from error
    return Description(
        max_model_len=reply.max_model_len,
        media_limits=dict(reply.media_limits),
        reasoning_parser=reply.output_format.reasoning.name or None,
        tool_call_parser=reply.output_format.tool_syntax or None,
        dtype=reply.dtype,
        system_fingerprint=reply.system_fingerprint,
    )
