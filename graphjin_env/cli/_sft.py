"""Turn exported trajectories or run logs into SFT records."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from .._model._values import STEP_STAGES
from ..sft._convert import FORMATS, TARGETS, convert
from ._arguments import number
from ._terminal import Exit, note


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "paths", nargs="+", metavar="EXPORT", help="an export, a run log or a --trajectories file; - for standard input"
    )
    add("--out", default="-", metavar="FILE", help="default: standard output")
    add("--format", choices=FORMATS, default="messages", help="TRL masks the prompt only for prompt-completion")
    add("--target", choices=TARGETS, default="json", help="what the server parses (default), or the bare program")
    add("--min-reward", type=number(float, 0), default=1.0, metavar="X", help="default: 1.0")
    add("--include-failed", action="store_true", help="keep episodes that did not pass")
    add("--allow-eval-side", action="store_true", help="keep episodes from the held-out side")
    add("--holdout", metavar="FILE|URL", help="drop the eval tasks of this split file or eval server")
    add("--stage", choices=(*STEP_STAGES, "all"), help="keep only this stage's steps")
    add("--best-of", type=number(int, 1), metavar="N", help="keep each task's N best episodes")
    add("--dedupe", action="store_true", help="drop exact duplicates")
    add("--drop-errors", action="store_true", help="drop steps that ended in an error")
    add("--skip-bad-lines", action="store_true", help="count damaged records and go on")


def run(args: Namespace) -> Exit:
    note(convert(**{name: value for name, value in vars(args).items() if name != "command"}))
    return Exit.DONE
