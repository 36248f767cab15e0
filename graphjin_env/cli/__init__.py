"""The `graphjin-env` command. Each module has one command's arguments and printing; its docstring is the help."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from .._core import __version__
from ..errors import GraphJinError
from . import (
    _compare,
    _debug,
    _doctor,
    _grpo,
    _measure,
    _policy_server,
    _report,
    _rollout,
    _rows,
    _sandbox,
    _sft,
    _tasks,
)
from ._arguments import UsageError, with_flags
from ._terminal import Exit, note, showing_warnings, stop_writing

__all__ = ["main"]

_COMMANDS = {
    "tasks": _tasks,
    "rollout": _rollout,
    "grpo": _grpo,
    "measure": _measure,
    "compare": _compare,
    "report": _report,
    "rows": _rows,
    "sft": _sft,
    "debug": _debug,
    "doctor": _doctor,
    "policy-server": _policy_server,
    "sandbox": _sandbox,
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. `argv` is the arguments, by default those of this process."""
    parser = argparse.ArgumentParser(prog="graphjin-env", description="A client for GraphJin's agent environment.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        # No abbreviations: a new flag would change what they mean.
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    args, unknown = parser.parse_known_args(argv)
    command = commands.choices[args.command]
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        with _sigterm_as_interrupt(), showing_warnings():
            code = _COMMANDS[args.command].run(args)
        sys.stdout.flush()
        return int(code)
    except UsageError as error:
        command.error(str(error))
    except KeyboardInterrupt:
        note("interrupted")
        return Exit.INTERRUPTED
    except BrokenPipeError:
        stop_writing(sys.stdout)
        return Exit.DONE
    except (GraphJinError, ImportError) as error:  # An ImportError here means that an optional package is missing.
        note(f"error: {with_flags(error, args)}")
    except OSError as error:
        note(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
    return Exit.FAILED


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """A scheduler's SIGTERM frees the worlds, as Ctrl-C does."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield
