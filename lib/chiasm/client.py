"""A small blocking client for the two gRPC services. Failures are raised as `chiasm.errors`."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import grpc

from chiasm.net.rpc import dial, error_from_status
from chiasm.net.tls import Identity
from chiasm.v1 import decoder_pb2, decoder_pb2_grpc, encoder_pb2, encoder_pb2_grpc
from chiasm.v1.common_pb2 import Media
from chiasm.v1.decoder_pb2 import Chat, Message, Part, Sampling, Stopping


def message(role: str, *content: str | bytes | Media) -> Message:
    """Strings are text, and bytes are an image file. A video is a `Media` with its kind set."""
    parts = [Part(text=item) if isinstance(item, str) else Part(media=_media(item)) for item in content]
    return Message(role=role, content=parts)


class _Client:
    def __init__(self, address: str, timeout: float | None = None, tls_dir: str | None = None) -> None:
        """`timeout` is the deadline of each call, in seconds. `tls_dir` is as the services' --tls-dir."""
        self._channel = dial(address, Identity.find(tls_dir), grpc)
        self._timeout = timeout

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class DecoderClient(_Client):
    def __init__(self, address: str, timeout: float | None = None, tls_dir: str | None = None) -> None:
        super().__init__(address, timeout, tls_dir)
        self._stub = decoder_pb2_grpc.DecoderStub(self._channel)

    def describe(self) -> decoder_pb2.DecoderDescribeResponse:
        with _typed_errors():
            return self._stub.Describe(decoder_pb2.DecoderDescribeRequest(), self._timeout)

    def load(self) -> decoder_pb2.DecoderLoadResponse:
        with _typed_errors():
            return self._stub.Load(decoder_pb2.DecoderLoadRequest(), self._timeout)

    def explain(self, messages: Iterable[Message]) -> decoder_pb2.ExplainResponse:
        with _typed_errors():
            return self._stub.Explain(decoder_pb2.GenerateRequest(chat=Chat(messages=messages)), self._timeout)

    def score(self, messages: Iterable[Message], answer_token_ids: Sequence[int]) -> list[float]:
        """The log-probability of each token of the answer."""
        prompt = decoder_pb2.GenerateRequest(chat=Chat(messages=messages))
        with _typed_errors():
            request = decoder_pb2.ScoreRequest(request=prompt, answer_token_ids=answer_token_ids)
            return [entry.chosen.logprob for entry in self._stub.Score(request, self._timeout).logprobs]

    def generate(
        self,
        messages: Iterable[Message] | None = None,
        *,
        token_ids: Sequence[int] | None = None,
        sampling: Sampling | None = None,
        stopping: Stopping | None = None,
        n: int = 1,
        top_logprobs: int | None = None,
    ) -> Generator[decoder_pb2.GenerateResponse, None, None]:
        """Give either messages or token ids. Closing the generator cancels the request."""
        if (messages is None) == (token_ids is None):
            raise TypeError("generate() takes either messages or token_ids")
        request = decoder_pb2.GenerateRequest(
            chat=None if messages is None else Chat(messages=messages),
            token_ids=None if token_ids is None else decoder_pb2.TokenIds(ids=token_ids),
            sampling=sampling,
            stopping=stopping,
            n=n,
            top_logprobs=top_logprobs,
        )
        return _stream(self._stub.Generate(request, self._timeout))


class EncoderClient(_Client):
    def __init__(self, address: str, timeout: float | None = None, tls_dir: str | None = None) -> None:
        super().__init__(address, timeout, tls_dir)
        self._stub = encoder_pb2_grpc.EncoderStub(self._channel)

    def describe(self) -> encoder_pb2.EncoderDescribeResponse:
        with _typed_errors():
            return self._stub.Describe(encoder_pb2.EncoderDescribeRequest(), self._timeout)

    def load(self) -> encoder_pb2.EncoderLoadResponse:
        with _typed_errors():
            return self._stub.Load(encoder_pb2.EncoderLoadRequest(), self._timeout)

    def plan(self, image: bytes | Media) -> encoder_pb2.PlanResponse:
        with _typed_errors():
            return self._stub.Plan(encoder_pb2.PlanRequest(media=_media(image)), self._timeout)

    def encode(
        self, image: bytes | Media, units: Iterable[int] = ()
    ) -> Generator[encoder_pb2.EncodeResponse, None, None]:
        """All units unless some are named. Closing the generator cancels those that remain."""
        return _stream(self._stub.Encode(encoder_pb2.EncodeRequest(media=_media(image), units=units), self._timeout))


def _media(image: bytes | Media) -> Media:
    return image if isinstance(image, Media) else Media(data=image)


@contextmanager
def _typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise error_from_status(error) from error


def _stream(call: Any) -> Generator[Any, None, None]:
    try:
        with _typed_errors():
            yield from call
    finally:
        call.cancel()
