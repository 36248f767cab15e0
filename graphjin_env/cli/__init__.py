"""The `graphjin-env` command. The docstring of the function that runs each command is its help."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence

from .._core import __version__
from ..errors import GraphJinError
from . import _debug, _doctor, _evaluation, _serve, _sft, _smoke
from ._arguments import UsageError, with_flags
from ._terminal import Exit, note, showing_warnings, stop_writing

__all__ = ["main"]

_COMMANDS = {
    "tasks": (_smoke.add_tasks_flags, _smoke.run_tasks),
    "rollout": (_smoke.add_rollout_flags, _smoke.run_rollout),
    "grpo": (_smoke.add_grpo_flags, _smoke.run_grpo),
    "measure": (_evaluation.add_measure_flags, _evaluation.run_measure),
    "compare": (_evaluation.add_compare_flags, _evaluation.run_compare),
    "report": (_evaluation.add_report_flags, _evaluation.run_report),
    "rows": (_evaluation.add_rows_flags, _evaluation.run_rows),
    "sft": (_sft.add_sft_flags, _sft.run_sft),
    "debug": (_debug.add_debug_flags, _debug.run_debug),
    "doctor": (_doctor.add_doctor_flags, _doctor.run_doctor),
    "policy-server": (_serve.add_policy_server_flags, _serve.run_policy_server),
    "sandbox": (_serve.add_sandbox_flags, _serve.run_sandbox),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code. `argv` is the arguments, by default those of this process."""
    parser = argparse.ArgumentParser(prog="graphjin-env", description="A client for GraphJin's agent environment.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_flags, run) in _COMMANDS.items():
        # No abbreviations: a new flag would change what they mean.
        add_flags(commands.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False))
    args, unknown = parser.parse_known_args(argv)
    command, (_, run) = commands.choices[args.command], _COMMANDS[args.command]
    if unknown:
        command.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        with _sigterm_as_interrupt(), showing_warnings():
            code = run(args)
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
