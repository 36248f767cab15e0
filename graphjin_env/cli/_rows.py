"""Write one row for each final attempt of a run, as CSV or JSON Lines."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from .._core.storage.files import replacing
from ..evaluation import load_run
from ..evaluation._rows import FORMATS, lines_of
from ._terminal import Exit, say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run log from `measure --out`, or a folder of `graphjin eval`")
    parser.add_argument("--out", default="-", metavar="FILE", help="default: standard output")
    parser.add_argument("--format", choices=FORMATS, help="default: csv, unless --out ends in .jsonl, .ndjson or .json")


def run(args: Namespace) -> Exit:
    by_name = "jsonl" if args.out.lower().endswith((".jsonl", ".ndjson", ".json")) else "csv"
    lines = lines_of(load_run(args.run).rows(), args.format or by_name)
    if args.out == "-":
        for line in lines:
            say(line)
    else:
        with replacing(args.out, [args.run]) as file:
            file.writelines(f"{line}\n".encode() for line in lines)
    return Exit.DONE
