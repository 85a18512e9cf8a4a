"""Reads the command line, runs the command, and turns a failure into one message."""

import argparse
import asyncio
import gc
import importlib
import os
import signal
import sys
from contextlib import suppress
from importlib.metadata import version
from typing import Any, cast

import uvloop

from chiasm.errors import ChiasmError, StartupError, is_out_of_memory
from chiasm.settings import Process
from chiasm.system.housekeeping import keep_house, raise_descriptor_limit
from chiasm.system.resources import require_port, return_freed_memory
from chiasm.telemetry.logs import set_up_logging
from chiasm.telemetry.traces import exporting
from chiasm_cli.commands import COMMANDS, Command
from chiasm_cli.flags import add_flags, read_flags
from chiasm_cli.serve.supervisor_channel import SupervisorChannel

_OBJECTS_BETWEEN_SCANS = 20_000  # more than one step of a thousand streams holds for a moment
_OUT_OF_MEMORY = "Not enough memory. Free some, raise this process's limit, or serve a smaller model."


def main() -> None:
    arguments = _parser().parse_args()
    command, lifeline = COMMANDS[arguments.command], SupervisorChannel.inherit()
    try:
        settings = read_flags(arguments, command.settings, command.positional)
        set_up_logging(lifeline.name if lifeline else arguments.command, getattr(settings, "log_format", "text"))
        if isinstance(settings, Process):
            _require_ports(settings)
        if command.is_service:
            endpoint = getattr(settings, "otlp_traces_endpoint", None)
            with exporting(arguments.command, endpoint), suppress(asyncio.CancelledError):
                uvloop.run(_run_service(command, settings, lifeline))
        else:
            uvloop.run(importlib.import_module(command.module).run(settings))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        if not isinstance(error, ChiasmError) and not is_out_of_memory(error):
            raise
        message = str(error) if isinstance(error, ChiasmError) else _OUT_OF_MEMORY
        if lifeline:
            lifeline.report_failure(message)
        else:
            print(f"chiasm {arguments.command}: {message}", file=sys.stderr)
        sys.exit(command.error_status)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="chiasm", description="Serve vision-language and reasoning models.")
    parser.add_argument("--version", action="version", version=version("chiasm"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
        add_flags(subparser, command.settings, command.positional)
    return parser


def _require_ports(settings: Process) -> None:
    require_port(settings.host, settings.port)
    if settings.metrics_port == settings.port:
        raise StartupError("--metrics-port and --port must differ.")
    if settings.metrics_port:
        require_port(settings.host, settings.metrics_port, "--metrics-port")


async def _run_service(command: Command, settings: Any, lifeline: SupervisorChannel | None) -> None:
    """SIGTERM leaves the service's block, so that it drains. SIGINT cancels it, which skips or ends the draining."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # loading blocks the event loop, and leaves nothing to clean up
    # What is made at start lives to the end. Scanning it again and again would slow the start, and pause streams.
    gc.disable()
    raise_descriptor_limit()
    async with importlib.import_module(command.module).running(settings):
        gc.collect()
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_SCANS)
        gc.enable()
        return_freed_memory()
        loop, task, stop = asyncio.get_running_loop(), cast(asyncio.Task[None], asyncio.current_task()), asyncio.Event()
        loop.add_signal_handler(signal.SIGTERM, stop.set)
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        chores = [asyncio.create_task(keep_house())]
        if lifeline:
            chores.append(asyncio.create_task(lifeline.send_heartbeats()))
        try:
            await stop.wait()
        finally:
            for chore in chores:
                chore.cancel()
