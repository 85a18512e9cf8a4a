"""Reads the command line, runs the command, and turns a failure into one message."""

import argparse
import asyncio
import gc
import importlib
import logging
import os
import signal
import sys
from importlib.metadata import version
from typing import Any

import uvloop

from chiasm.errors import ChiasmError
from chiasm.machine import require_port, return_freed_memory
from chiasm_cli.commands import COMMANDS, Command
from chiasm_cli.flags import add_flags, read_flags
from chiasm_cli.lifeline import Lifeline

_OBJECTS_BETWEEN_SCANS = 20_000  # more than one step of a thousand streams holds for a moment
_OUT_OF_MEMORY = "Not enough memory. Free some, raise this process's limit, or serve a smaller model."


def main() -> None:
    arguments = _parser().parse_args()
    command, lifeline = COMMANDS[arguments.command], Lifeline.inherit()
    _set_up_logging(lifeline.name if lifeline else arguments.command)
    try:
        settings = read_flags(arguments, command.settings, command.positional)
        if command.is_service:
            uvloop.run(_run_service(command, settings, lifeline))
        else:
            uvloop.run(importlib.import_module(command.module).run(settings))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        if not isinstance(error, ChiasmError) and not _is_out_of_memory(error):
            raise
        message = str(error) if isinstance(error, ChiasmError) else _OUT_OF_MEMORY
        if lifeline:
            lifeline.report_failure(message)
        else:
            print(f"chiasm {arguments.command}: {message}", file=sys.stderr)
        sys.exit(command.error_status)


def _is_out_of_memory(error: Exception) -> bool:
    """Under a limit on address space, the failure surfaces in whichever library allocates next."""
    signs = ("allocate memory", "out of memory", "bad_alloc", "failed to map segment")
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="chiasm", description="Serve vision-language and reasoning models.")
    parser.add_argument("--version", action="version", version=version("chiasm"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
        add_flags(subparser, command.settings, command.positional)
    return parser


def _set_up_logging(name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name:<9} %(message)s", datefmt="%H:%M:%S")
    for package in (
        "chiasm",
        "chiasm_cli",
        "chiasm_kernels",
        "chiasm_gateway",
        "chiasm_decoder",
        "chiasm_encoder",
        "chiasm_operator",
    ):
        logging.getLogger(package).setLevel(logging.INFO)


async def _run_service(command: Command, settings: Any, lifeline: Lifeline | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # loading blocks the event loop, and leaves nothing to clean up
    require_port(settings.host, settings.port)
    # What is made at start lives to the end. Scanning it again and again would slow the start, and pause streams.
    gc.disable()
    async with importlib.import_module(command.module).running(settings):
        gc.collect()
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_SCANS)
        gc.enable()
        return_freed_memory()
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        if lifeline:
            lifeline.report_ready()
        await stop.wait()
        await asyncio.sleep(settings.shutdown_delay)
