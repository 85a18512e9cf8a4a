"""What the model would be shown, and how it would be run."""

from chiasm.v1 import decoder_pb2 as wire
from chiasm.v1.common_pb2 import Media
from chiasm_decoder.server.preprocessor import Job
from chiasm_decoder.tokenizer.tokenizer import Vocabulary

_SAMPLING_FIELDS = {field.name for field in wire.Sampling.DESCRIPTOR.fields} - {"seed"}


def explain(job: Job, vocabulary: Vocabulary, start: wire.Start, seed: int | None) -> wire.ExplainResponse:
    prompt, options = job.built.prompt, job.options
    images = [
        wire.ExplainedImage(
            place=item.place,
            digest=item.plan.digest,
            width=item.plan.width,
            height=item.plan.height,
            corrections=[*item.plan.corrections, *_concessions(item.media)],
            frames=item.plan.frames,
            units=len(item.slots),
            slots=sum(item.slots.values()),
        )
        for item in job.built.items
    ]
    return wire.ExplainResponse(
        prompt=vocabulary.decode(prompt.token_ids) if job.built.text is None else job.built.text,
        token_ids=prompt.token_ids,
        prompt_fingerprint=job.built.fingerprint(),
        images=images,
        sampling=wire.Sampling(seed=seed, **{name: getattr(options, name) for name in _SAMPLING_FIELDS}),
        max_tokens=options.max_tokens,
        stop_tokens=[wire.Token(id=token, piece=vocabulary.pieces[token]) for token in sorted(options.stop_token_ids)],
        stop_strings=options.stop_strings,
        start=start,
        thinking_budget=options.thinking_budget,
        is_constrained=job.grammar is not None,
    )


def _concessions(media: Media) -> list[str]:
    if media.max_frames:
        return ["fewer frames, to fit the context"]
    return ["smaller frames, to fit the context"] if media.max_unit_slots else []
