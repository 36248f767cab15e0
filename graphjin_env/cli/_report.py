"""Write one self-contained HTML page about one or more runs."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..evaluation import report
from ._terminal import Exit, say


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run logs from `measure --out`, oldest first")
    parser.add_argument("--out", default="report.html", metavar="FILE", help="default: report.html")


def run(args: Namespace) -> Exit:
    report(args.runs, args.out)
    say(f"wrote {args.out}")
    return Exit.DONE
