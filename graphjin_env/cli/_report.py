"""Write one self-contained HTML page about run logs and training logs."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..evaluation import report
from ._terminal import Exit, say


def add_arguments(parser: ArgumentParser) -> None:
    runs = "run logs from `measure --out` or GraphJin's run folders, oldest first, and a collector's training logs"
    parser.add_argument("runs", nargs="+", metavar="RUN", help=runs)
    parser.add_argument("--out", default="report.html", metavar="FILE", help="default: report.html")


def run(args: Namespace) -> Exit:
    report(args.runs, args.out)
    say(f"wrote {args.out}")
    return Exit.DONE
