"""Say whether one run is better than another, task by task, or which of many is the best."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..evaluation import Comparison, Ranking, compare, rank
from ._arguments import UsageError
from ._terminal import Exit, say, say_json

_EXITS = {"passed": Exit.DONE, "failed": Exit.BELOW_GATE, "undecided": Exit.UNGRADED}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "before", metavar="BEFORE", help="a run log from `measure --out`, or a folder of `graphjin eval`"
    )
    parser.add_argument("after", metavar="AFTER", help="another")
    parser.add_argument("more", nargs="*", default=[], metavar="MORE", help="more runs, to rank them all")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--fail-if-worse",
        action="store_true",
        help="exit 4 if it is worse, breaks tasks or is less safe, and 3 if missing grades could hide that",
    )
    parser.add_argument("--force", action="store_true", help="compare runs that are not comparable")


def run(args: Namespace) -> Exit:
    if args.more and args.fail_if_worse:
        raise UsageError("--fail-if-worse takes two runs: a baseline and a candidate")
    if args.more:
        _print(rank([args.before, args.after, *args.more], force=args.force), args)
        return Exit.DONE
    comparison = compare(args.before, args.after, force=args.force)
    _print(comparison, args)
    return _EXITS[comparison.gate] if args.fail_if_worse else Exit.DONE


def _print(result: Comparison | Ranking, args: Namespace) -> None:
    if args.json:
        say_json(result.to_json())
    else:
        say(result)
