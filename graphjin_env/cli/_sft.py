"""The command `sft`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..client import Environment
from ..sft._convert import FORMATS, REASONING_FIELDS, STAGES, TARGETS, convert
from ..sft._holdout import is_url
from ._arguments import add_connection_arguments, number, with_flags
from ._terminal import Exit, note


def add_sft_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="EXPORT", help="an export, a run log or a --trajectories file; - for stdin")
    add("--out", default="-", metavar="FILE", help="default: standard output")
    add("--format", choices=FORMATS, default="messages", help="TRL masks the prompt only for prompt-completion")
    add("--target", choices=TARGETS, default="json", help="what the server parses (default), or the bare program")
    add("--min-reward", type=number(float, 0), default=1.0, metavar="X", help="default: 1.0")
    add("--include-failed", action="store_true", help="keep episodes that did not pass")
    add("--allow-eval-side", action="store_true", help="keep episodes from the held-out side")
    add("--holdout", metavar="SPLIT", help="drop the eval tasks of auto:RATIO, a split file or an eval server's URL")
    add("--stage", choices=(*STAGES, "all"), help="keep only this stage's steps; a tool-calling chat's is agent")
    add("--best-of", type=number(int, 1), metavar="N", help="keep each task's N best episodes")
    add("--dedupe", action="store_true", help="drop exact duplicates")
    add("--drop-errors", action="store_true", help="drop steps and tool calls that ended in an error")
    add("--skip-bad-lines", action="store_true", help="count damaged records and go on")
    add("--keep-reasoning", action="store_true", help="put a completion's thought before it, in <think> tags")
    add("--reasoning-field", choices=REASONING_FIELDS, help="keep the thought in this field; gpt-oss reads thinking")
    add("--split-calls", action="store_true", help="write a turn with several tool calls as a turn for each")
    add("--no-metadata", action="store_false", dest="metadata", help="leave out reward, task_id and stage")
    add_connection_arguments(parser)


def run_sft(args: Namespace) -> Exit:
    """Turn exported trajectories or run logs into SFT records."""
    options = {name: value for name, value in vars(args).items() if name not in ("command", "header", "wait")}
    if is_url(args.holdout):
        options["holdout"] = Environment(args.holdout, timeout=30.0, headers=dict(args.header))
        options["holdout"].wait_until_ready(args.wait)
    note(with_flags(convert(**options), args))
    return Exit.DONE
