"""Write one self-contained HTML page about run logs and training logs."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..evaluation import report
from ._terminal import Exit, say


def add_arguments(parser: ArgumentParser) -> None:
    runs = "run logs from `measure --out` or GraphJin's run folders, oldest first, and a collector's training logs"
    parser.add_argument("runs", nargs="+", metavar="RUN", help=runs)
    parser.add_argument("--out", default="report.html", metavar="FILE", help="default: report.html")
    keep = "whose transcripts to keep, if they do not all fit; repeatable"
    parser.add_argument("--task", action="append", default=[], help=f"a slug or task id {keep}")
    parser.add_argument("--step", action="append", default=[], type=int, metavar="N", help=f"a training step {keep}")


def run(args: Namespace) -> Exit:
    report(args.runs, args.out, tasks=args.task, steps=args.step)
    say(f"wrote {args.out}")
    return Exit.DONE
