"""Periodic upkeep in every service: reports running out of file descriptors, and releases memory when idle."""

import asyncio
import errno
import gc
import logging
import os
import resource
import time
from contextlib import suppress

from chiasm.system.resources import return_freed_memory

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.05  # CPU time per second below which a service is idle; answering probes takes less


def raise_descriptor_limit() -> None:
    """Raises the soft limit on open files to the hard limit. The usual 1024 is far too few for a gateway."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def run_housekeeping() -> None:
    """Runs the upkeep once a second, until it is cancelled."""
    had_descriptors, was_busy = True, False
    while True:
        before = time.process_time()
        await asyncio.sleep(1)
        is_busy = time.process_time() - before > _IDLE_SECONDS
        if was_busy and not is_busy:
            gc.collect()  # a failed request's body may be held by a reference cycle with its exception
            await asyncio.to_thread(return_freed_memory)
        has_descriptors = _has_descriptors()
        if had_descriptors and not has_descriptors:
            limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            log.error("Out of file descriptors, so new connections are dropped. The limit is %d (ulimit -n)", limit)
        had_descriptors, was_busy = has_descriptors, is_busy


def _has_descriptors() -> bool:
    """Tries to open a file. Both the event loop and gRPC silently drop connections that they cannot accept."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno not in (errno.EMFILE, errno.ENFILE)
    return True
