"""Checks a request and works out all that follows from it. Generate runs the result, and Explain describes it."""

import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from chiasm.errors import InvalidRequestError
from chiasm.limits import require_within
from chiasm.output.formats import ReasoningFormat, ToolSyntax
from chiasm.output.thought import Phase, phase_after
from chiasm.tasks import run_in_thread
from chiasm.v1.decoder_pb2 import Chat, GenerateRequest, GenerateResponse, ScoreRequest
from chiasm_decoder.encoder_client import Caller
from chiasm_decoder.engine.interfaces import Progress, Writer
from chiasm_decoder.grammars.builder import GrammarSpec, specify_grammar
from chiasm_decoder.grammars.constrained_choice import ConstrainedChoice, ThoughtMasks, unpack_mask
from chiasm_decoder.grammars.pool import GrammarPool, RequestGrammar
from chiasm_decoder.output.output_processor import Choice, ForcedTokens
from chiasm_decoder.output.replay import Replayed, replay, require_consistent
from chiasm_decoder.prompt.builder import BuiltPrompt, PromptBuilder
from chiasm_decoder.prompt.validation import begun_answer, read_object, text_bytes
from chiasm_decoder.request import Request, SamplingParams
from chiasm_decoder.server.sampling_params import OptionReader, read_choices
from chiasm_decoder.tokenizer.tokenizer import Vocabulary

_Writer = TypeVar("_Writer", bound=Writer)


@dataclass(frozen=True)
class Job:
    built: BuiltPrompt
    options: SamplingParams
    choice_count: int
    phase: Phase
    grammar: GrammarSpec | None
    new_choice: Callable[[], Choice]


@dataclass(frozen=True)
class Answer:
    """What the engine runs for a job, and the state of its choices."""

    request: Request
    choices: Mapping[int, Writer]
    replayed: Mapping[int, Replayed] = field(default_factory=dict)
    grammar: RequestGrammar | None = None

    async def settle(self, lasts: Mapping[int, Progress]) -> dict[int, Progress]:
        """Asks the grammar about each of these choices' last token, and returns its final progress."""
        choices = {index: each for index in lasts if isinstance(each := self.choices[index], ConstrainedChoice)}
        if not (self.grammar and choices):
            return dict(lasts)
        states = await self.grammar.advance({index: each.take_input(lasts[index]) for index, each in choices.items()})
        return {index: each.settle(lasts[index], states[index]) for index, each in choices.items()}


class _MadeAtFirstUse(dict[int, _Writer]):
    """Choices by index. A queued request has none yet, whatever its `n`."""

    def __init__(self, make: Callable[[], _Writer]) -> None:
        self._make = make

    def __missing__(self, index: int) -> _Writer:
        return self.setdefault(index, self._make())


@dataclass(frozen=True)
class Jobs:
    vocabulary: Vocabulary
    prompts: PromptBuilder
    options: OptionReader
    grammars: GrammarPool
    thought_masks: ThoughtMasks
    markers: ReasoningFormat | None
    syntax: ToolSyntax | None

    async def prepare(self, request: GenerateRequest, caller: Caller) -> Job:
        read_choices(request)
        if request.HasField("chat"):
            built = await self.prompts.from_chat(request.chat, caller, answer=request.stopping.max_tokens)
        elif request.HasField("raw_text"):
            built = await self.prompts.from_text(request.raw_text)
        elif request.HasField("token_ids"):
            built = await self.prompts.from_token_ids(request.token_ids.ids)
        else:
            raise InvalidRequestError("The request needs chat, raw_text or token_ids.")
        size = text_bytes(request.chat) + request.structure.ByteSize()
        return await run_in_thread(size, partial(self._assemble, request, built))

    @asynccontextmanager
    async def answering(self, job: Job, so_far: GenerateResponse) -> AsyncIterator[Answer]:
        """Holds the job's grammar, if it has one, and brings its choices to where `so_far` left them."""
        async with AsyncExitStack() as stack:
            choices: Mapping[int, Writer] = _MadeAtFirstUse(job.new_choice)
            grammar = None
            if job.grammar:
                grammar = await stack.enter_async_context(self.grammars.open(job.grammar, job.options.cache_salt))
                first_mask = unpack_mask(grammar.first_bitmask, len(self.vocabulary.pieces))
                choices = _MadeAtFirstUse(lambda: ConstrainedChoice(job.new_choice(), first_mask, self.thought_masks))
            request = Request(job.built.prompt, job.options, {index: [] for index in range(job.choice_count)})
            answer = Answer(request, choices, grammar=grammar)
            yield await self._resume(answer, so_far) if so_far.choices else answer

    def scoring(self, job: Job, scoring: ScoreRequest) -> Answer:
        token_ids = scoring.answer_token_ids
        require_within("answer_token_ids", len(token_ids), 1, job.options.max_tokens, "The size of")
        self.options.check_tokens("answer_token_ids", token_ids)
        options = SamplingParams(
            max_tokens=len(token_ids),
            temperature=0,
            top_logprobs=scoring.request.top_logprobs,
            priority=scoring.request.priority,
            cache_salt=secrets.token_hex(),  # which no cached block has
        )
        return Answer(Request(job.built.prompt, options), {0: ForcedTokens(token_ids, self.vocabulary)})

    async def _resume(self, answer: Answer, so_far: GenerateResponse) -> Answer:
        request, count = answer.request, len(answer.request.choices)

        def feed() -> dict[int, Replayed]:
            self.options.check_tokens("so_far", (token for delta in so_far.choices for token in delta.token_ids))
            return replay(so_far.choices, answer.choices, count)

        replayed = await run_in_thread(so_far.ByteSize(), feed)
        lasts = await answer.settle({index: own.last for index, own in replayed.items() if own.token_ids})
        for index, last in lasts.items():
            replayed[index].last = last
        require_consistent(replayed, count)
        everyone = {index: replayed.get(index) or Replayed() for index in range(count)}
        unfinished = {index: own.token_ids for index, own in everyone.items() if not own.last.finish_reason}
        return replace(answer, request=Request(request.prompt, request.options, unfinished), replayed=replayed)

    def _assemble(self, request: GenerateRequest, built: BuiltPrompt) -> Job:
        chat, is_chat = request.chat, request.HasField("chat")
        markers = self.markers if is_chat else None
        begun = begun_answer(chat, markers)
        phase = phase_after(built.text or "", begun, markers)
        opener = self.syntax.opener if self.syntax and chat.tools else ""
        options = self.options.read(request, built.prompt)
        options = replace(options, thinking_budget=self._budget(request, markers), call_opener=opener)
        grammar = self._specify_grammar(request, markers, phase, begun)
        drop_space = self.vocabulary.drops_first_space and is_chat and not begun
        new_choice = partial(Choice, options, self.vocabulary, markers, phase, drop_first_space=drop_space)
        return Job(built, options, read_choices(request), phase, grammar, new_choice)

    def _budget(self, request: GenerateRequest, markers: ReasoningFormat | None) -> int | None:
        budget = request.thinking_budget if request.HasField("thinking_budget") else None
        if budget and markers is None:
            raise InvalidRequestError(
                "thinking_token_budget and reasoning_effort need a reasoning format, and this model is served "
                "without one (--reasoning-parser).",
                param="thinking_token_budget",
                code="unsupported_parameter",
            )
        return 0 if self._forbids_thinking(request.chat, markers) else budget

    def _forbids_thinking(self, chat: Chat, markers: ReasoningFormat | None) -> bool:
        """Also refuses the variables that the template would ignore."""
        variables = read_object(chat.template_variables, "chat_template_kwargs")
        template = self.prompts.templates.for_chat(chat)
        unused = {name: value for name, value in variables.items() if not template.uses(name)}
        wish = unused.pop("enable_thinking", None)
        if wish is not None and wish is not False and not (wish is True and markers):
            unused["enable_thinking"] = wish
        if unused:
            raise InvalidRequestError(
                f"This model's chat template has no variable {next(iter(unused))[:100]!r} to set.",
                param="chat_template_kwargs",
                code="unsupported_parameter",
            )
        return wish is False

    def _specify_grammar(
        self, request: GenerateRequest, markers: ReasoningFormat | None, phase: Phase, begun: str
    ) -> GrammarSpec | None:
        grammar = specify_grammar(request.structure, request.chat, self.syntax, markers, phase is Phase.UNDECIDED)
        if grammar is None:
            return None
        conflicts = {
            "min_tokens": request.stopping.min_tokens,
            "ignore_eos": request.stopping.ignore_eos,
            "continue_final_message": begun.strip() and phase is Phase.ANSWER,
        }
        for param in filter(conflicts.get, conflicts):
            raise InvalidRequestError(f"{param} cannot be combined with enforced {grammar.param}.", param=param)
        return grammar
