"""Holds a client's channels, and turns gRPC's failures into `chiasm.errors`."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import grpc

from chiasm.net.rpc import dial, error_from_status
from chiasm.net.tls import Identity


class BaseClient:
    """Opens one channel for each address, and closes them all at the end of a `with` block."""

    def __init__(self, addresses: Sequence[str], timeout: float | None, tls_dir: str | None) -> None:
        identity = Identity.find(tls_dir)
        self._channels = [dial(address, identity, grpc) for address in addresses]
        self._timeout = timeout

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def typed_errors() -> Iterator[None]:
    """Raises a failed gRPC call as the matching class of `chiasm.errors`."""
    try:
        yield
    except grpc.RpcError as error:
        raise error_from_status(error) from error


def read_stream(call: Any) -> Generator[Any, None, None]:
    """Yields the responses of a streaming call, and cancels the call when the generator is closed."""
    try:
        with typed_errors():
            yield from call
    finally:
        call.cancel()
