"""Puts a decoder together."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

import torch

from chiasm import rpc
from chiasm.checkpoint import Checkpoint
from chiasm.fingerprint import take_fingerprint
from chiasm.settings import DecoderSettings
from chiasm.v1.decoder_pb2 import DecoderDescribeResponse
from chiasm.v1.decoder_pb2_grpc import add_DecoderServicer_to_server
from chiasm_decoder.budget import plan_budget
from chiasm_decoder.encoders import Encoders
from chiasm_decoder.engine import Engine
from chiasm_decoder.model.config import read_config
from chiasm_decoder.model.language_model import LanguageModel
from chiasm_decoder.options import OptionReader
from chiasm_decoder.prompts import PromptBuilder
from chiasm_decoder.scheduler import Scheduler
from chiasm_decoder.service import DecoderService
from chiasm_decoder.template import ChatTemplate
from chiasm_decoder.vocabulary import Vocabulary
from chiasm_kernels.select import free_memory, prepare_kernels

log = logging.getLogger(__name__)

# A step wins the GIL back some 150 times, and Python's default would let each wait 5 ms for a busy event loop.
_SWITCH_INTERVAL = 0.0002


@asynccontextmanager
async def running(settings: DecoderSettings) -> AsyncIterator[None]:
    service = _assemble(settings)
    sys.setswitchinterval(_SWITCH_INTERVAL)
    thread = ThreadPoolExecutor(1, "engine")
    log.info("Warming the kernels")
    await asyncio.wrap_future(thread.submit(service.engine.warm_up))

    register = partial(add_DecoderServicer_to_server, service)
    async with asyncio.TaskGroup() as tasks:  # if the engine dies, so does the service
        tasks.create_task(asyncio.wait_for(asyncio.wrap_future(thread.submit(service.engine.run)), None))
        try:
            async with service.encoders.pool, rpc.serving("chiasm.v1.Decoder", register, settings.host, settings.port):
                yield
        finally:
            service.engine.stop()


def _assemble(settings: DecoderSettings) -> DecoderService:
    checkpoint = Checkpoint.open(settings.model, settings.revision)
    config = read_config(checkpoint)
    vocabulary = Vocabulary(checkpoint)
    template = ChatTemplate(checkpoint, vocabulary, settings.chat_template)
    kernels = prepare_kernels(checkpoint, settings.dtype, language=True)
    log.info("Loading the language model at %s on %s", kernels.dtype_name, kernels.device)
    model = LanguageModel(checkpoint, config, kernels)

    block_size, on_gpu = settings.block_size, kernels.device.type == "cuda"
    gpu_total = torch.cuda.mem_get_info(kernels.device)[1] if on_gpu else None
    free = free_memory(kernels.device)
    context, blocks = plan_budget(settings, config.context, model.block_bytes(block_size), free, gpu_total)
    log.info("The KV cache holds %d tokens, and a request up to %d", blocks * block_size, context)
    model.make_cache(blocks, block_size)
    step_tokens = settings.max_num_batched_tokens or (8192 if on_gpu else 256)

    image_limit = settings.image_limit if checkpoint.family.vision else 0
    fingerprint = take_fingerprint(checkpoint, settings)
    encoders = Encoders(settings.encoder_address if image_limit else [], fingerprint)
    end_tokens = [vocabulary.eos_token_id, template.end_of_turn()]
    return DecoderService(
        description=DecoderDescribeResponse(
            served_names=settings.served_model_name or [settings.model],
            fingerprint=fingerprint,
            max_model_len=context,
            media_limits={"image": image_limit} if image_limit else {},
            dtype=kernels.dtype_name,
            device=str(kernels.device),
        ),
        vocabulary=vocabulary,
        prompts=PromptBuilder(vocabulary, template, encoders, image_limit, context),
        options=OptionReader(checkpoint, end_tokens, config.vocabulary, context),
        encoders=encoders,
        engine=Engine(model, Scheduler(blocks, block_size, settings.max_num_seqs, step_tokens), block_size),
    )
