"""Multiplexing many generations over one GenerateMany stream, at the decoder's end and at the gateway's."""

import asyncio
import signal
from contextlib import aclosing
from dataclasses import replace

import grpc
import pytest

from chiasm import errors
from chiasm.client import message
from chiasm.net.admission import BufferLimit, MemoryAccount, ReplyBuffer
from chiasm.settings import GatewayOptions
from chiasm.v1 import decoder_pb2 as wire
from chiasm.v1.decoder_pb2_grpc import DecoderStub
from chiasm_gateway.routing.discovery import StaticDiscovery
from chiasm_gateway.routing.multiplexer import MultiplexClient
from chiasm_gateway.routing.router import Router
from chiasm_gateway.routing.usage import UsageMeter
from tests.support.processes import Service, wait_until


def request(text, tokens=12, **sampling):
    return wire.GenerateRequest(
        chat=wire.Chat(messages=[message("user", text)]),
        sampling=wire.Sampling(**{"temperature": 0} | sampling),
        stopping=wire.Stopping(max_tokens=tokens, ignore_eos=True),
    )


def meter():
    return UsageMeter(ReplyBuffer(MemoryAccount(BufferLimit("gateway", 1)), 2**20, "Too much is unread."))


def token_ids(responses):
    return [token for response in responses for delta in response.choices for token in delta.token_ids]


def test_calls_on_one_stream_answer_fail_and_are_cancelled_each_on_its_own(tiny_vlm):
    asked = [request("One"), request("Two", temperature=-1), request("Three", 4000), request("Four")]
    calls = [wire.GenerateManyRequest(call=number, request=each) for number, each in enumerate(asked)]
    with grpc.insecure_channel(tiny_vlm.addresses("decoder")[0]) as channel:
        stub = DecoderStub(channel)
        batches = stub.GenerateMany(iter([*calls, wire.GenerateManyRequest(call=2)]))
        events = [event for batch in batches for event in batch.events]
        for call in (0, 3):
            own = [event.response for event in events if event.call == call]
            assert token_ids(own) == token_ids(stub.Generate(asked[call]))
        ends = {event.call: (event.end.status, event.end.param) for event in events if event.HasField("end")}
        assert ends == {0: (0, ""), 1: (grpc.StatusCode.INVALID_ARGUMENT.value[0], "temperature"), 3: (0, "")}

        with pytest.raises(grpc.RpcError, match="The call 2 is running already"):
            list(stub.GenerateMany(iter([calls[2], calls[2]])))
    wait_until(tiny_vlm.is_idle)


class OldReleaseDiscovery(StaticDiscovery):
    """Makes its decoders look like those of a release that has no GenerateMany."""

    async def decoders(self, model, has_media):
        [decoder] = await super().decoders(model, has_media)
        decoder.stub.GenerateMany = None
        return [replace(decoder, report=decoder.report._replace(description=wire.DecoderDescribeResponse()))]


@pytest.mark.parametrize("discovery_class", [StaticDiscovery, OldReleaseDiscovery])
async def test_a_reader_that_is_late_leaves_or_times_out_harms_no_other(tiny_vlm, discovery_class):
    discovery = discovery_class(tiny_vlm.addresses("decoder"))
    async with discovery.watching():
        await asyncio.to_thread(wait_until, discovery.models)
        model, router = discovery.find("tiny", ""), Router(discovery, GatewayOptions())

        async def read(responses):
            return token_ids([each async for each in responses])

        late, leaving = (router.generate(model, request("Hi", tokens), meter()) for tokens in (50, 4000))
        first = await anext(late)
        async with aclosing(leaving):
            await anext(leaving)
        expected = await read(router.generate(model, request("Hi", 50), meter()))
        assert token_ids([first]) + await read(late) == expected
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(read(router.generate(model, request("Hi", 4000), meter())), 0.01)
        assert [peer.in_flight for peer in discovery.pool.peers] == [0]
    wait_until(tiny_vlm.is_idle)


async def test_a_stopping_decoder_finishes_its_calls_and_takes_no_new_one(tiny_vlm_folder):
    with Service("decoder", tiny_vlm_folder, "--limit-mm-per-prompt=image=0", "--shutdown-timeout=100") as decoder:
        async with grpc.aio.insecure_channel(decoder.address) as channel:
            retired = []
            client = MultiplexClient(DecoderStub(channel), lambda: retired.append(True))
            running = client.generate(request("Hi", 2000), meter())
            first = await anext(running)
            decoder.process.send_signal(signal.SIGTERM)
            with pytest.raises(errors.UnavailableError, match="shutting down"):
                while True:
                    assert [each async for each in client.generate(request("Hi", 1), meter())]
            assert retired == [True]
            assert len(token_ids([first, *[each async for each in running]])) == 2000
            assert await asyncio.to_thread(decoder.process.wait, 50) == 0
