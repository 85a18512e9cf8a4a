"""Checks a request and works out all that follows from it. Generate runs the result, and Explain describes it."""

import asyncio
import secrets
from dataclasses import dataclass, replace

from chiasm.errors import InvalidRequestError
from chiasm.limits import require_within
from chiasm.output.formats import ReasoningFormat, ToolSyntax
from chiasm.output.thought import Phase, phase_after
from chiasm.v1.decoder_pb2 import Chat, GenerateRequest, ScoreRequest
from chiasm_decoder.chats import begun_answer, read_object
from chiasm_decoder.choice import Choice, Recital, Writer
from chiasm_decoder.constraints import Constraint, Constraints
from chiasm_decoder.encoders import Caller
from chiasm_decoder.grammar import write_grammar
from chiasm_decoder.options import OptionReader, read_choices
from chiasm_decoder.prompts import BuiltPrompt, PromptBuilder
from chiasm_decoder.resumption import Replayed, replay
from chiasm_decoder.sequence import Options, Prompt, Request
from chiasm_decoder.vocabulary import Vocabulary


@dataclass(frozen=True)
class Job:
    request: Request
    built: BuiltPrompt
    phase: Phase
    is_constrained: bool
    choices: list[Writer]
    replayed: Replayed


@dataclass(frozen=True)
class Jobs:
    vocabulary: Vocabulary
    prompts: PromptBuilder
    options: OptionReader
    constraints: Constraints
    markers: ReasoningFormat | None
    syntax: ToolSyntax | None

    async def prepare(self, request: GenerateRequest, caller: Caller) -> Job:
        read_choices(request)
        if request.HasField("chat"):
            built = await self.prompts.from_chat(request.chat, caller, answer=request.stopping.max_tokens)
        elif request.HasField("raw_text"):
            built = await self.prompts.from_text(request.raw_text)
        elif request.HasField("token_ids"):
            self.options.check_tokens("prompt", request.token_ids.ids)
            built = BuiltPrompt(Prompt(list(request.token_ids.ids)))
        else:
            raise InvalidRequestError("The request needs chat, raw_text or token_ids.")
        return await asyncio.to_thread(self._assemble, request, built)

    async def prepare_scoring(self, scoring: ScoreRequest, caller: Caller) -> Job:
        job, answer = await self.prepare(scoring.request, caller), scoring.answer_token_ids
        require_within("answer_token_ids", len(answer), 1, job.request.options.max_tokens, "The size of")
        self.options.check_tokens("answer_token_ids", answer)
        options = Options(
            max_tokens=len(answer),
            temperature=0,
            top_logprobs=scoring.request.top_logprobs,
            priority=scoring.request.priority,
            cache_salt=secrets.token_hex(),  # which no cached block has
        )
        recital: list[Writer] = [Recital(answer, self.vocabulary)]
        return replace(job, request=Request(job.request.prompt, options), choices=recital, replayed=replay([], recital))

    def _assemble(self, request: GenerateRequest, built: BuiltPrompt) -> Job:
        chat, is_chat = request.chat, request.HasField("chat")
        markers = self.markers if is_chat else None
        begun = begun_answer(chat, markers)
        phase = phase_after(built.text or "", begun, markers)
        opener = self.syntax.opener if self.syntax and chat.tools else ""
        options = self.options.read(request, built.prompt)
        options = replace(options, thinking_budget=self._budget(request, markers), call_opener=opener)
        constraint = self._constrain(request, markers, phase, begun)
        drop_space = self.vocabulary.drops_first_space and is_chat and not begun
        choices: list[Writer] = [
            Choice(
                options, self.vocabulary, markers, phase, constraint and constraint.copy(), drop_first_space=drop_space
            )
            for _ in range(read_choices(request))
        ]
        self.options.check_tokens("so_far", (token for delta in request.so_far.choices for token in delta.token_ids))
        replayed = replay(request.so_far.choices, choices)
        request_now = Request(built.prompt, options, replayed.unfinished)
        return Job(request_now, built, phase, bool(constraint), choices, replayed)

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
        unused = {name: value for name, value in variables.items() if not self.prompts.template.uses(name)}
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

    def _constrain(
        self, request: GenerateRequest, markers: ReasoningFormat | None, phase: Phase, begun: str
    ) -> Constraint | None:
        grammar = write_grammar(request.structure, request.chat, self.syntax, markers)
        if grammar is None:
            return None
        conflicts = {
            "min_tokens": request.stopping.min_tokens,
            "ignore_eos": request.stopping.ignore_eos,
            "continue_final_message": begun.strip() and phase is Phase.ANSWER,
        }
        for param in filter(conflicts.get, conflicts):
            raise InvalidRequestError(f"{param} cannot be combined with enforced {grammar.param}.", param=param)
        return self.constraints.compile(grammar, phase)
