"""Asks a model's pods for their load, once a second, and passes on the autoscalers' advice."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import grpc

from chiasm.cluster import objects
from chiasm.cluster.status import Role, Status
from chiasm.net.rpc import dial
from chiasm.net.tls import Identity
from chiasm.v1 import decoder_pb2, encoder_pb2
from chiasm.v1.decoder_pb2_grpc import DecoderStub
from chiasm.v1.encoder_pb2_grpc import EncoderStub
from chiasm_operator.api.spec import DecoderAutoscaling, EncoderAutoscaling
from chiasm_operator.autoscaling.policy import Autoscaler, Sample
from chiasm_operator.plan.observed import Move, Observed
from chiasm_operator.plan.pod_template import PORTS

_INTERVAL = 1
_TIMEOUT = 2


class _Subject(NamedTuple):
    policy: DecoderAutoscaling | EncoderAutoscaling
    current: int
    addresses: list[str]
    max_num_seqs: int


class LoadWatch:
    def __init__(self, wake: Callable[[], None], tls_dir: str | None) -> None:
        self._identity = Identity.find(tls_dir)
        self.moves: dict[Role, Move] = {}
        self._wake = wake
        self._subjects: dict[Role, _Subject] = {}
        self._task: asyncio.Task[None] | None = None

    def follow(self, seen: Observed, status: Status) -> None:
        self._subjects = {}
        for role in status.active.roles if status.active else ():
            policy = seen.spec.of(role).autoscaling
            if status.active and policy and policy.mode == "operator":
                addresses = [objects.ready_address(pod, PORTS[role]) for pod in seen.pods_of(status.active, role)]
                self._subjects[role] = _Subject(
                    policy, status.of(role).desired, list(filter(None, addresses)), seen.spec.decoder.max_num_seqs
                )
        self.moves = {}
        if not self._subjects:
            self.stop()
        elif self._task is None:
            self._task = asyncio.create_task(self._watch())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
        self._task = None

    async def _watch(self) -> None:
        autoscalers = {role: Autoscaler() for role in PORTS}
        channels: dict[str, grpc.aio.Channel] = {}
        try:
            while True:
                subjects = self._subjects
                addresses = {address for subject in subjects.values() for address in subject.addresses}
                before, self._identity = self._identity, self._identity and self._identity.renewed()
                for address in channels.keys() - (addresses if before == self._identity else set()):
                    await channels.pop(address).close()
                channels |= {each: dial(each, self._identity) for each in addresses - channels.keys()}
                for role, subject in subjects.items():
                    await self._advise(role, subject, autoscalers[role], channels)
                await asyncio.sleep(_INTERVAL)
        finally:
            await asyncio.gather(*(channel.close() for channel in channels.values()))

    async def _advise(
        self, role: Role, subject: _Subject, autoscaler: Autoscaler, channels: Mapping[str, grpc.aio.Channel]
    ) -> None:
        policy, current, addresses, _ = subject
        answers = await asyncio.gather(*(_sample(channels[each], subject) for each in addresses))
        samples = {address: sample for address, sample in zip(addresses, answers, strict=True) if sample}
        if (advice := autoscaler.advise(time.monotonic(), current, samples, policy)) != current:
            self.moves[role] = Move(current, advice)
            self._wake()


async def _sample(channel: grpc.aio.Channel, subject: _Subject) -> Sample | None:
    load: Any
    policy = subject.policy
    try:
        if isinstance(policy, EncoderAutoscaling):
            load = await EncoderStub(channel).Load(encoder_pb2.EncoderLoadRequest(), timeout=_TIMEOUT)  # type: ignore[misc]
            done = load.plans + load.encoded_units + load.cached_units  # a repeated picture needs only a plan
            return Sample(load.queued_units / policy.target_queue, 0, min(1, load.queued_units), done)
        load = await DecoderStub(channel).Load(decoder_pb2.DecoderLoadRequest(), timeout=_TIMEOUT)  # type: ignore[misc]
    except grpc.RpcError:
        return None
    # Requests that wait for embeddings need more encoders, not more decoders.
    cache = (load.used_blocks - load.blocks_awaiting_media) / load.total_blocks / policy.target_kv_use
    use = 1 if load.queued else min(1, (load.running + load.waiting) / subject.max_num_seqs)
    return Sample(load.queued / policy.target_queue, cache, use, load.generated_tokens)
