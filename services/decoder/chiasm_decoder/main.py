"""Puts a decoder together."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from importlib.metadata import version

import torch

from chiasm.documents import short_digest
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.fingerprint import Fingerprints, sample_digest
from chiasm.net import features
from chiasm.net.admission import BufferLimit, RequestLimit
from chiasm.net.grpc_server import serving
from chiasm.output.wire import format_to_wire
from chiasm.settings import DecoderSettings
from chiasm.system.resources import MIB
from chiasm.system.watchdog import Watchdog
from chiasm.v1.decoder_pb2 import DecoderDescribeResponse
from chiasm.v1.decoder_pb2_grpc import add_DecoderServicer_to_server
from chiasm_decoder import metrics
from chiasm_decoder.encoder_client import Encoders
from chiasm_decoder.engine.engine import Engine
from chiasm_decoder.engine.kv_cache_size import KvCacheSize, choose_context, plan_budget
from chiasm_decoder.engine.model_runner import ModelRunner
from chiasm_decoder.engine.scheduler import Scheduler
from chiasm_decoder.engine.tensor_parallel import TPWorkers
from chiasm_decoder.grammars.constrained_choice import make_thought_masks
from chiasm_decoder.grammars.pool import GrammarPool
from chiasm_decoder.model.config import ModelConfig, read_config, require_divisible
from chiasm_decoder.model.language_model import LanguageModel
from chiasm_decoder.output.format_detection import choose_markers, choose_syntax
from chiasm_decoder.prompt.builder import PromptBuilder
from chiasm_decoder.prompt.template_loader import load_templates, read_sources
from chiasm_decoder.server.preprocessor import Jobs
from chiasm_decoder.server.sampling_params import OptionReader
from chiasm_decoder.server.service import DecoderService
from chiasm_decoder.tokenizer.tokenizer import Vocabulary
from chiasm_kernels.select import free_memory, prepare_kernels
from chiasm_kernels.shard import Shard

log = logging.getLogger(__name__)

# A step wins the GIL back some 150 times, and Python's default would let each wait 5 ms for a busy event loop.
_SWITCH_INTERVAL = 0.0002


@asynccontextmanager
async def running(settings: DecoderSettings) -> AsyncIterator[None]:
    service = assemble(settings)
    sys.setswitchinterval(_SWITCH_INTERVAL)
    thread = ThreadPoolExecutor(1, "engine")
    log.info("Warming the kernels")
    await asyncio.wrap_future(thread.submit(service.engine.warm_up))

    register = partial(add_DecoderServicer_to_server, service)
    engine = thread.submit(service.engine.run)
    engine.add_done_callback(_exit_if_failed)
    metrics.show_load(service.load)
    server = serving("chiasm.v1.Decoder", register, settings, service.engine.watchdog, service.stopping.set)
    try:
        async with service.encoders.pool, server:
            yield
    finally:
        service.jobs.grammars.close()
        service.engine.stop()
        await asyncio.wrap_future(engine)  # its last step still reports to the event loop


def _exit_if_failed(engine: Future[None]) -> None:
    """A decoder with no engine would accept requests and never answer them."""
    if error := engine.exception():
        log.critical("The engine failed", exc_info=error)
        os._exit(1)


def assemble(settings: DecoderSettings) -> DecoderService:
    checkpoint = Checkpoint.open(settings.model, settings.revision, settings.load_format)
    config = read_config(checkpoint)
    require_divisible(config, settings.tensor_parallel_size)
    vocabulary = Vocabulary(
        checkpoint, config.vocabulary, filter(None, [settings.reasoning_start, settings.reasoning_end])
    )
    sources = read_sources(checkpoint, settings.chat_template)
    clues = " ".join([checkpoint.config["model_type"], *vocabulary.added.values()])
    markers = choose_markers(settings, "".join(sources.values()), clues)
    syntax = choose_syntax(settings, sources.get("tool_use", sources["default"]), clues)
    log.info("Reasoning format: %s. Tool syntax: %s", *(each.name if each else "none" for each in (markers, syntax)))
    templates = load_templates(checkpoint, vocabulary, sources, syntax, settings)
    context = choose_context(settings, config.context, config.context_reason)
    runner, (context, blocks), step_tokens = _load_model(settings, checkpoint, config, context)
    kernels, block_size = runner.kernels, settings.block_size

    media_limits = settings.media_limits(checkpoint.family)
    for kind in sorted({kind for kind, count in settings.limit_mm_per_prompt.items() if count} - media_limits.keys()):
        log.warning("This model takes no %s, whatever --limit-mm-per-prompt allows", kind)
    fingerprints = Fingerprints(checkpoint, settings)
    encoders = Encoders(settings.encoder_address if media_limits else [], fingerprints, settings.tls_dir)
    prompts = PromptBuilder(vocabulary, templates, encoders, media_limits, context, markers)
    end_tokens = [vocabulary.eos_token_id, *(template.end_of_turn() for template in templates.all)]
    options = OptionReader(checkpoint, end_tokens, config.vocabulary, context)
    grammars = GrammarPool(vocabulary, options.end_tokens, settings)
    thought_masks = make_thought_masks(vocabulary, options.end_tokens, markers.end) if markers else {}
    output_format = format_to_wire(markers, syntax)
    what_decides_answers = [
        dict(fingerprints.current.parts),
        sample_digest(checkpoint.tensors),
        checkpoint.read_json("generation_config.json"),
        vocabulary.digest,
        [template.source for template in templates.all],
        settings.media_placement,
        str(output_format),
        kernels.dtype_name,
        version("chiasm"),
    ]
    scheduler = Scheduler(blocks, block_size, settings.max_num_seqs, step_tokens, settings.max_embedding_mib * MIB)
    requests, flags = settings.max_num_seqs + settings.max_queued_requests, "--max-num-seqs, --max-queued-requests"
    return DecoderService(
        description=DecoderDescribeResponse(
            served_names=settings.served_model_name or [settings.model],
            fingerprint=fingerprints.current,
            max_model_len=context,
            media_limits=media_limits,
            dtype=kernels.dtype_name,
            device=str(kernels.device),
            output_format=output_format,
            generates_many=True,
            features=features.DECODER.names,
            system_fingerprint=f"fp_{short_digest(what_decides_answers)}",
        ),
        vocabulary=vocabulary,
        jobs=Jobs(vocabulary, prompts, options, grammars, thought_masks, markers, syntax),
        encoders=encoders,
        engine=Engine(runner, scheduler, block_size, Watchdog(settings.stuck_timeout)),
        text_requests=RequestLimit("decoder", requests, flags),
        media_requests=RequestLimit("decoder", requests, flags),
        encoding_requests=RequestLimit(
            "decoder", settings.max_encoding_requests or requests, "--max-encoding-requests"
        ),
        buffers=BufferLimit("decoder", settings.max_buffered_mib),
    )


def _load_model(
    settings: DecoderSettings, checkpoint: Checkpoint, config: ModelConfig, context: int
) -> tuple[ModelRunner, KvCacheSize, int]:
    """Also returns the most tokens in a step."""
    shard = Shard(0, settings.tensor_parallel_size)
    kernels = prepare_kernels(checkpoint, settings, language=True, shard=shard)
    log.info("Loading the language model at %s on %s", kernels.dtype_name, kernels.device)
    followers = TPWorkers(settings, checkpoint)
    model = LanguageModel(checkpoint, config, kernels, shard)

    on_gpu = kernels.device.type == "cuda"
    step_tokens = settings.max_num_batched_tokens or (8192 if on_gpu else 256)
    free = min([*followers.wait_until_loaded(), free_memory(kernels.device)])
    free = max(0, free - model.working_bytes(step_tokens, settings.max_num_seqs)) if on_gpu else free // shard.size
    gpu_total = torch.cuda.mem_get_info(kernels.device)[1] if on_gpu else None
    budget = plan_budget(settings, context, model.block_bytes(settings.block_size), free, gpu_total)
    log.info(
        "The KV cache holds %d tokens, and a request up to %d", budget.blocks * settings.block_size, budget.context
    )
    return followers.begin(model, settings, budget), budget, step_tokens
