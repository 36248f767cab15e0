"""Everything that the commands print. Model output is untrusted, so no control character gets through."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from datetime import timedelta
from enum import IntEnum
from typing import Any, TextIO

from .._core.types import server_info
from .._core.types.episode import Episode
from ..runner import Runner

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CLEAR_LINE = "\r\x1b[K"


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    UNGRADED = 3
    BELOW_GATE = 4
    INTERRUPTED = 130


def say(text: object) -> None:
    """A result, on standard output."""
    _write(sys.stdout, _printable(text) + "\n")


def say_json(value: object) -> None:
    say(json.dumps(value, indent=2))


def note(text: object) -> None:
    """Progress or a warning, on standard error."""
    _write(sys.stderr, _CLEAR_LINE * sys.stderr.isatty() + _printable(text) + "\n")


def say_if_sandbox(health: server_info.Health) -> None:
    if server_info.is_sandbox(health):
        say(server_info.SANDBOX_NOTICE)


def outcome(episode: Episode) -> str:
    """No command sets `suspect_reward`, so only a fault has no reward."""
    if episode.reward is None:
        return f"ungraded ({episode.error})"
    why = episode.error or episode.score.get("failure_category") or episode.status
    return f"reward {episode.reward:.3f}  {'pass' if episode.passed else f'fail ({why})'}"


def stop_writing(stream: TextIO) -> None:
    """The reader has gone. Send the rest nowhere, or Python complains at exit."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def showing_warnings() -> Iterator[None]:
    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            note(f"warning: {record.getMessage()}")

    logger, handler = logging.getLogger("graphjin_env"), Handler(logging.WARNING)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", RuntimeWarning)
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            yield
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def progress(runner: Runner) -> Iterator[None]:
    """One line that updates on a terminal. Elsewhere, a plain line now and then, and one at the end."""
    started, finished, live = time.monotonic(), threading.Event(), sys.stderr.isatty()

    def show() -> None:
        while not finished.wait(0.2 if live else 15.0):
            line = _progress_line(runner.state(), time.monotonic() - started)
            _write(sys.stderr, _CLEAR_LINE + line if live else line + "\n")

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        _write(sys.stderr, _CLEAR_LINE * live)
    note(_progress_line(runner.state(), time.monotonic() - started))


def _progress_line(state: dict[str, Any], elapsed: float) -> str:
    done, left = state["graded"] + state["ungraded"], state["queued"] + state["running"]
    line = f"{done}/{done + left} episodes, {state['ungraded']} ungraded, {state['retries']} retries"
    line += f", {timedelta(seconds=round(elapsed))}"
    return line + (f", about {timedelta(seconds=round(elapsed * left / done))} left" if done and left else "")


def _printable(text: object) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def _write(stream: TextIO, text: str) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:  # go on, so that the exit code still tells the result
        stop_writing(stream)
