"""The one owner of a decoder's embeddings, and of their budget (--max-embedding-mib). It holds no tensors.

A request is granted room for all the units that it lacks at once, and only then are they fetched. So it can always
finish its prefill, which still begins with the first unit to arrive. Afterwards its embeddings serve only to recompute
a preempted sequence, and are evicted when another request needs the room.
"""

from collections.abc import Callable, Iterable, Iterator

from chiasm_decoder.engine.request_queue import RequestQueue
from chiasm_decoder.request import Embedding, Request, Span, Unit


class EmbeddingStore:
    """Only this class changes a request's `granted_units` and `embeddings`."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes = 0  # granted, whether or not they have arrived
        self._max_bytes = max_bytes
        self._queue = RequestQueue()
        self._is_turn_of_smallest = False
        self._pinned: dict[Request, int] = {}  # the bytes of each request that is still to be prefilled
        self._evictable: dict[Request, int] = {}  # and of each other one, the oldest first

    def enqueue(self, request: Request, spans: Iterable[Span]) -> bool:
        """Queues the request for a grant if it lacks one for any of these spans, and says whether it does."""
        if size := sum(_ungranted(request, spans).values()):
            self._queue.add(request, size)
        request.awaits_grant = request in self._queue
        return size > 0

    def grant(self, needed_spans: Callable[[Request], Iterable[Span]]) -> Iterator[tuple[Request, list[Unit]]]:
        """Yields each request that now gets room, with the units to fetch: the oldest and the smallest in turn."""
        while request := self._queue.first(by_size=self._is_turn_of_smallest):
            units = _ungranted(request, needed_spans(request))  # fewer, if its prefix has been cached meanwhile
            if units and not self._make_room(sum(units.values())):
                if all(holder in self._queue for holder in self._pinned):
                    # No holder can finish without a further grant, so one must overdraw, and always the same one.
                    request = max(self._pinned, key=self._pinned.__getitem__, default=request)
                elif smallest := self._overtaker(request, sum(units.values()), needed_spans):
                    request, self._is_turn_of_smallest = smallest, True
                else:
                    return
                units = _ungranted(request, needed_spans(request))
            if size := sum(units.values()):
                self.bytes += size
                self._pinned[request] = self._pinned.get(request, 0) + size
                request.granted_units.update(units)
            self._queue.discard(request)
            request.awaits_grant = False
            self._is_turn_of_smallest = not self._is_turn_of_smallest
            yield request, list(units)

    def put(self, request: Request, unit: Unit, embedding: Embedding) -> None:
        if unit in request.granted_units:  # or the request has ended or been evicted since it asked
            request.embeddings[unit] = embedding

    def pin(self, request: Request) -> None:
        if request in self._evictable:
            self._pinned[request] = self._evictable.pop(request)

    def unpin(self, request: Request) -> None:
        if request in self._pinned:
            self._evictable[request] = self._pinned.pop(request)

    def release(self, request: Request) -> None:
        self._queue.discard(request)
        self.bytes -= self._pinned.pop(request, 0) + self._evictable.pop(request, 0)
        request.awaits_grant = False
        request.granted_units.clear()
        request.embeddings.clear()

    def _overtaker(
        self, blocked: Request, size: int, needed_spans: Callable[[Request], Iterable[Span]]
    ) -> Request | None:
        """The smallest request, if it fits and `blocked` has to wait for older ones anyway. So that cannot starve."""
        smallest = self._queue.first(by_size=True)
        if not smallest or not self._make_room(sum(_ungranted(smallest, needed_spans(smallest)).values())):
            return None
        older = sum(held for holder, held in self._pinned.items() if holder.arrival < blocked.arrival)
        return smallest if older and older + size > self._max_bytes else None

    def _make_room(self, size: int) -> bool:
        while self.bytes + size > self._max_bytes and self._evictable:
            self.release(next(iter(self._evictable)))
        return self.bytes + size <= self._max_bytes


def _ungranted(request: Request, spans: Iterable[Span]) -> dict[Unit, int]:
    """The bytes of each unit. A file that is in the prompt twice counts once."""
    row_bytes = request.prompt.row_bytes
    return {span.unit: (span.end - span.start) * row_bytes for span in spans if span.unit not in request.granted_units}
