"""The `chiasm.v1.Decoder` service."""

import time
from contextlib import aclosing
from dataclasses import dataclass

from chiasm.errors import InvalidRequestError
from chiasm.rpc import Context, errors_as_status
from chiasm.v1 import decoder_pb2 as wire
from chiasm.v1 import decoder_pb2_grpc
from chiasm_decoder.encoders import Encoders
from chiasm_decoder.engine import Engine
from chiasm_decoder.generation import Generation
from chiasm_decoder.options import OptionReader, read_choices
from chiasm_decoder.prompts import BuiltPrompt, PromptBuilder
from chiasm_decoder.sequence import Prompt, Request
from chiasm_decoder.vocabulary import Vocabulary


@dataclass(frozen=True)
class DecoderService(decoder_pb2_grpc.DecoderServicer):
    description: wire.DecoderDescribeResponse
    vocabulary: Vocabulary
    prompts: PromptBuilder
    options: OptionReader
    encoders: Encoders
    engine: Engine

    async def Describe(self, request: wire.DecoderDescribeRequest, context: Context) -> wire.DecoderDescribeResponse:
        return self.description

    async def Load(self, request: wire.DecoderLoadRequest, context: Context) -> wire.DecoderLoadResponse:
        scheduler = self.engine.scheduler
        return wire.DecoderLoadResponse(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            total_blocks=scheduler.pool.size,
            used_blocks=scheduler.pool.size - scheduler.pool.free,
            encoder_problem=self.encoders.problem() if self.description.media_limits else "",
            generated_tokens=self.engine.generated_tokens,
            preemptions=scheduler.preemptions,
        )

    async def Explain(self, request: wire.ExplainRequest, context: Context) -> wire.ExplainResponse:
        async with errors_as_status(context):
            built = await self.prompts.build(request.chat, _deadline(context))
            return wire.ExplainResponse(prompt=built.text or "", token_ids=built.prompt.token_ids)

    async def Generate(self, request: wire.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Written and not yielded: gRPC leaves a cancelled generator for the garbage collector to close.
        async with errors_as_status(context, request.request_id):
            choices, deadline = read_choices(request), _deadline(context)
            built = await self._build(request, deadline)
            work = Request(built.prompt, self.options.read(request, built.prompt), choices)
            generation = Generation(work, built, self.engine, self.encoders, self.vocabulary, deadline)
            async with aclosing(generation.stream()) as responses:
                async for response in responses:
                    await context.write(response)

    async def _build(self, request: wire.GenerateRequest, deadline: float | None) -> BuiltPrompt:
        if request.HasField("chat"):
            return await self.prompts.build(request.chat, deadline)
        if not request.HasField("token_ids"):
            raise InvalidRequestError("The request needs either chat or token_ids.")
        self.options.check_tokens("token_ids", request.token_ids.ids)
        return BuiltPrompt(Prompt(list(request.token_ids.ids)))


def _deadline(context: Context) -> float | None:
    remaining = context.time_remaining()
    return None if remaining is None else time.monotonic() + remaining
