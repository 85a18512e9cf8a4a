"""The `chiasm.v1.Decoder` service."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial

from google.protobuf.message import Message

from chiasm.errors import InvalidRequestError, MismatchError, UnavailableError
from chiasm.limits import MAX_JSON_VALUES, require_within
from chiasm.media import has_media
from chiasm.net import features
from chiasm.net.admission import BufferLimit, MemoryAccount, RequestLimit
from chiasm.net.rpc import STOPPING, Context, errors_as_status, tracked
from chiasm.tasks import run_in_thread
from chiasm.v1 import decoder_pb2 as wire
from chiasm.v1 import decoder_pb2_grpc
from chiasm.v1.common_pb2 import Origin
from chiasm_decoder.encoder_client import Caller, Encoders
from chiasm_decoder.engine.engine import Engine
from chiasm_decoder.prompt.validation import require_few_parts
from chiasm_decoder.server.explain import explain
from chiasm_decoder.server.multiplexer import MultiplexServer
from chiasm_decoder.server.preprocessor import Answer, Job, Jobs
from chiasm_decoder.server.response_stream import Generation
from chiasm_decoder.tokenizer.tokenizer import Vocabulary

# gRPC keeps a call's bytes beside the parsed request, and media inside it is copied once more to be sent on.
_COPIES_OF_TEXT, _COPIES_OF_MEDIA = 2, 3
_SCORED_ENTRY_BYTES = 100  # a log-probability in a Score reply, parsed and serialized


@dataclass(frozen=True)
class DecoderService(decoder_pb2_grpc.DecoderServicer):
    description: wire.DecoderDescribeResponse
    vocabulary: Vocabulary
    jobs: Jobs
    encoders: Encoders
    engine: Engine
    text_requests: RequestLimit
    media_requests: RequestLimit  # apart, so that requests that wait for encoders keep no text out
    encoding_requests: RequestLimit  # those with media, until their first token
    buffers: BufferLimit
    stopping: asyncio.Event = field(default_factory=asyncio.Event)

    async def Describe(self, request: wire.DecoderDescribeRequest, context: Context) -> wire.DecoderDescribeResponse:
        return self.description

    async def Load(self, request: wire.DecoderLoadRequest, context: Context) -> wire.DecoderLoadResponse:
        return self.load()

    def load(self) -> wire.DecoderLoadResponse:
        scheduler = self.engine.scheduler
        running, waiting = list(scheduler.running), scheduler.waiting_counts()  # the engine's thread changes them
        return wire.DecoderLoadResponse(
            running=len(running),
            waiting=sum(waiting.values()),
            total_blocks=scheduler.pool.size,
            used_blocks=scheduler.pool.size - scheduler.pool.free,
            encoder_problem=self.encoders.problem() if self.description.media_limits else "",
            generated_tokens=self.engine.generated_tokens,
            preemptions=scheduler.preemptions,
            queued=sum(count for request, count in waiting.items() if not request.awaits_media),
            blocks_awaiting_media=len(
                {block for each in running if each.request.awaits_media for block in each.blocks}
            ),
            embedding_bytes=scheduler.embeddings.bytes,
            buffered_bytes=self.buffers.bytes,
        )

    async def Explain(self, request: wire.GenerateRequest, context: Context) -> wire.ExplainResponse:
        async with errors_as_status(context):
            with self._admitted("Explain", request, _deadline(context)) as caller:
                job = await self._prepare(request, caller)
                if job.grammar:
                    await self.jobs.grammars.check(job.grammar, request.cache_salt)
                job = replace(job, built=await self.jobs.prompts.inspect_videos(job.built, caller))
            seed = request.sampling.seed if request.sampling.HasField("seed") else None
            return explain(job, self.vocabulary, self._start(request, job), seed)

    async def Generate(self, request: wire.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        # Written and not yielded: gRPC leaves a cancelled generator for the garbage collector to close.
        responses = self._generate(request, _deadline(context))
        async with errors_as_status(context), aclosing(responses):
            async for response in responses:
                await context.write(response)

    async def GenerateMany(  # type: ignore[override]
        self, requests: AsyncIterator[wire.GenerateManyRequest], context: Context
    ) -> None:
        async with errors_as_status(context):
            await MultiplexServer(partial(self._generate, deadline=_deadline(context))).serve(requests, context)

    async def Score(self, request: wire.ScoreRequest, context: Context) -> wire.ScoreResponse:
        async with errors_as_status(context):
            with (
                self._admitted("Score", request.request, _deadline(context)) as caller,
                ExitStack() as until_first_token,
            ):
                self._admit_to_encoding(request.request, until_first_token)
                job = await self._prepare(request.request, caller, whole=request)
                answer, scored = self.jobs.scoring(job, request), wire.ScoreResponse()
                entries = len(request.answer_token_ids) * (1 + request.request.top_logprobs)
                caller.account.reserve(_SCORED_ENTRY_BYTES * entries)
                async with aclosing(self._generation(job, answer, caller).stream(None)) as responses:
                    async for response in responses:
                        until_first_token.close()
                        scored.logprobs.extend(response.choices[0].logprobs)
                        scored.usage.CopyFrom(response.usage)
            return scored

    async def Tokenize(self, request: wire.TokenizeRequest, context: Context) -> wire.TokenizeResponse:
        async with errors_as_status(context):
            # More than the context, because callers tokenize to learn how much they must cut.
            prompts, room = self.jobs.prompts, max(MAX_JSON_VALUES, self.description.max_model_len)
            with self._holding(request) as account:
                features.DECODER.require_known(request)
                if request.HasField("chat"):
                    caller = Caller(Origin(cache_salt=request.cache_salt), _deadline(context), account)
                    built = await prompts.from_chat(request.chat, caller, room)
                elif request.HasField("raw_text"):
                    built = await prompts.from_text(request.raw_text, room)
                else:
                    raise InvalidRequestError("The request needs chat or raw_text.")
                token_ids = built.prompt.token_ids
                pieces = (self.vocabulary.pieces[token_id] for token_id in token_ids) if request.with_pieces else ()
                return await run_in_thread(
                    len(token_ids), lambda: wire.TokenizeResponse(token_ids=token_ids, pieces=pieces)
                )

    async def Detokenize(self, request: wire.DetokenizeRequest, context: Context) -> wire.DetokenizeResponse:
        def decode() -> wire.DetokenizeResponse:
            features.DECODER.require_known(request)
            self.jobs.options.check_tokens("tokens", request.token_ids)
            return wire.DetokenizeResponse(text=self.vocabulary.decode(request.token_ids))

        async with errors_as_status(context):
            most = max(MAX_JSON_VALUES, self.description.max_model_len)
            require_within("tokens", len(request.token_ids), 0, most, "The size of")
            return await run_in_thread(4 * len(request.token_ids), decode)

    async def Upload(self, requests: object, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            with MemoryAccount(self.buffers) as account:
                await self.encoders.uploads.serve(context, account.reserve)

    async def _generate(
        self, request: wire.GenerateRequest, deadline: float | None
    ) -> AsyncGenerator[wire.GenerateResponse, None]:
        if self.stopping.is_set():  # gRPC refuses only new streams
            raise UnavailableError("The decoder is shutting down.", code=STOPPING)
        with self._admitted("Generate", request, deadline) as caller, ExitStack() as until_first_token:
            self._admit_to_encoding(request, until_first_token)
            job, start = await self._begin(request, caller)
            async with self.jobs.answering(job, request.so_far) as answer:
                generation = self._generation(job, answer, caller)
                if request.early_usage:
                    yield wire.GenerateResponse(usage=generation.usage)
                async with aclosing(generation.stream(start, request.so_far.usage.cached_tokens)) as responses:
                    async for response in responses:
                        until_first_token.close()
                        yield response

    @contextmanager
    def _admitted(self, method: str, request: wire.GenerateRequest, deadline: float | None) -> Iterator[Caller]:
        with (
            tracked(method, request.request_id, request.traceparent) as span,
            self._holding(request, request.HasField("so_far")) as account,
        ):
            origin = Origin(request_id=request.request_id, traceparent=span.traceparent, cache_salt=request.cache_salt)
            yield Caller(origin, deadline, account)

    @contextmanager
    def _holding(
        self, request: wire.GenerateRequest | wire.TokenizeRequest, is_resumed: bool = False
    ) -> Iterator[MemoryAccount]:
        """Counts a request and its bytes, or refuses it."""
        require_few_parts(request.chat)
        is_media = has_media(request.chat)
        with (
            (self.media_requests if is_media else self.text_requests).admit(is_resumed),
            MemoryAccount(self.buffers) as account,
        ):
            account.reserve(request.ByteSize() * (_COPIES_OF_MEDIA if is_media else _COPIES_OF_TEXT))
            yield account

    def _admit_to_encoding(self, request: wire.GenerateRequest, until_first_token: ExitStack) -> None:
        if has_media(request.chat):
            until_first_token.enter_context(self.encoding_requests.admit(request.HasField("so_far")))

    async def _prepare(self, request: wire.GenerateRequest, caller: Caller, whole: Message | None = None) -> Job:
        """`whole` is the call's own message, if that is not the request itself."""
        features.DECODER.require_known(whole or request)
        job = await self.jobs.prepare(request, caller)
        caller.account.reserve(job.built.size)
        return job

    def _generation(self, job: Job, answer: Answer, caller: Caller) -> Generation:
        return Generation(answer, job.built.items, self.engine, self.encoders, self.vocabulary, caller)

    async def _begin(self, request: wire.GenerateRequest, caller: Caller) -> tuple[Job, wire.Start]:
        """A resumed answer keeps the seed and the date that it began with."""
        earlier = request.so_far.start if request.HasField("so_far") else None
        if earlier:
            request.sampling.seed = earlier.seed
            if request.HasField("chat"):
                request.chat.template_date = earlier.template_date
        today = date.today().isoformat()
        job = await self._prepare(request, caller)
        start = self._start(request, job)
        start.prompt_fingerprint, start.seed = job.built.fingerprint(), job.options.seed
        start.template_date = (request.chat.template_date or today) if request.HasField("chat") else ""
        if earlier and start != earlier:
            raise MismatchError("The answer cannot be resumed here: the model or the prompt differs from its start.")
        return job, start

    def _start(self, request: wire.GenerateRequest, job: Job) -> wire.Start:
        return wire.Start(
            output_format=self.description.output_format if request.HasField("chat") else None,
            phase=wire.Phase.ValueType(job.phase.value),
            system_fingerprint=self.description.system_fingerprint,
        )


def _deadline(context: Context) -> float | None:
    remaining = context.time_remaining()
    return None if remaining is None else time.monotonic() + remaining
