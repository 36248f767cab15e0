"""Say whether one run is better than another, task by task."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from ..evaluation import compare
from ._terminal import Exit, say, say_json

_EXITS = {"passed": Exit.DONE, "failed": Exit.BELOW_GATE, "undecided": Exit.UNGRADED}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "before", metavar="BEFORE", help="a run log from `measure --out`, or a folder of `graphjin eval`"
    )
    parser.add_argument("after", metavar="AFTER", help="another")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--fail-if-worse",
        action="store_true",
        help="exit 4 if it is worse, breaks tasks or is less safe, and 3 if missing grades could hide that",
    )
    parser.add_argument("--force", action="store_true", help="compare runs that are not comparable")


def run(args: Namespace) -> Exit:
    comparison = compare(args.before, args.after, force=args.force)
    if args.json:
        say_json(comparison.to_json())
    else:
        say(comparison)
    return _EXITS[comparison.gate] if args.fail_if_worse else Exit.DONE
