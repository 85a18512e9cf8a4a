"""What the decoder's encoder client does when its only encoder dies."""

import asyncio

import grpc
import pytest

from chiasm.errors import ChiasmError
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.fingerprint import Fingerprints
from chiasm.settings import ModelOptions
from chiasm.v1 import encoder_pb2
from chiasm.v1.common_pb2 import Media, Origin
from chiasm.v1.encoder_pb2_grpc import EncoderServicer, add_EncoderServicer_to_server
from chiasm_decoder.encoder_client import EncoderRouter, RequestContext
from tests.support.mock_server import serving
from tests.support.processes import wait_until


@pytest.mark.parametrize("sends_its_unit", [True, False])
async def test_an_only_encoder_that_is_lost(tiny_vlm_folder, sends_its_unit):
    """Dying after its last unit fails no request. A file that it keeps dying on is quarantined."""

    class Dying(EncoderServicer):
        def Describe(self, request, context):
            return encoder_pb2.EncoderDescribeResponse(hidden_size=1, dtype="float32", fingerprint=fingerprints.current)

        def Plan(self, request, context):
            return encoder_pb2.PlanResponse(digest=request.media.digest, layout=[encoder_pb2.Segment(slots=1)])

        def Encode(self, request, context):
            calls.append(request)
            if sends_its_unit:
                yield encoder_pb2.EncodeResponse(rows=1, dtype="float32", data=bytes(4))
            context.abort(grpc.StatusCode.UNAVAILABLE, "Socket closed")

    calls, outcomes, fingerprints = [], [], Fingerprints(Checkpoint.open(str(tiny_vlm_folder)), ModelOptions())
    with serving(add_EncoderServicer_to_server, Dying()) as address:
        encoders, request_context = EncoderRouter([address], fingerprints, None), RequestContext(Origin(), None, None)
        async with encoders.pool:
            for _ in range(4):
                await asyncio.to_thread(wait_until, lambda: not encoders.problem())
                try:
                    [item] = await encoders.plan({"here": Media(data=b"file")}, request_context)
                    await encoders.encode(
                        item, item.tokens_by_unit, lambda *_: outcomes.append("delivered"), request_context
                    )
                except ChiasmError as error:
                    outcomes.append(error.code)
    expected = ["delivered"] * 4 if sends_its_unit else [None, None, "too_many_tries", "too_many_tries"]
    assert (outcomes, len(calls)) == (expected, 4 if sends_its_unit else 2)
