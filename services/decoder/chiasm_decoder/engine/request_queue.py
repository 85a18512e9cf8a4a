"""A queue of requests that can be served oldest first or smallest first, at a cost that does not grow with it."""

from bisect import bisect_left, insort

from chiasm_decoder.request import Request


class RequestQueue:
    """Keeps requests sorted both by arrival and by size. Priority comes first in both orders."""

    def __init__(self) -> None:
        self._sizes: dict[Request, int] = {}
        self._by_age: list[Request] = []
        self._by_size: list[Request] = []

    def __contains__(self, request: Request) -> bool:
        return request in self._sizes

    def add(self, request: Request, size: int) -> None:
        """Adds a request. One that is already queued keeps its place and its size."""
        if request not in self._sizes:
            self._sizes[request] = size
            insort(self._by_age, request, key=_age)
            insort(self._by_size, request, key=self._size)

    def discard(self, request: Request) -> None:
        if request in self._sizes:
            del self._by_age[bisect_left(self._by_age, _age(request), key=_age)]
            del self._by_size[bisect_left(self._by_size, self._size(request), key=self._size)]
            del self._sizes[request]

    def first(self, *, by_size: bool) -> Request | None:
        """Returns the smallest or the oldest request of the best priority, and leaves it in the queue."""
        order = self._by_size if by_size else self._by_age
        return order[0] if order else None

    def _size(self, request: Request) -> tuple[int, int, int]:
        return request.params.priority, self._sizes[request], request.arrival


def _age(request: Request) -> tuple[int, int]:
    return request.params.priority, request.arrival
