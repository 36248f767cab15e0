"""The commands that measure checkpoints: `measure`, `compare`, `report` and `rows`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from .._core.storage.files import replacing
from ..evaluation import Comparison, Ranking, compare, load_run, measure, rank, report
from ..evaluation._measure import choose_tasks
from ..evaluation._run import FORMATS, lines_of
from ..evaluation._summary import figures
from ..sandbox import Solver
from . import _arguments as arguments
from ._arguments import UsageError, add_external_arguments, add_policy_arguments, number, player_from
from ._terminal import Exit, note, progress, say, say_json


def add_measure_flags(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser, many_servers=True)
    parser.add_argument("--repeats", type=number(int, 1), default=3, metavar="K", help="attempts a task (default 3)")
    arguments.add_task_arguments(parser)
    parser.add_argument("--label", default="", help="the checkpoint's name, for the log and the report")
    parser.add_argument("--out", metavar="RUN.jsonl", help="write a run log")
    parser.add_argument("--resume", action="store_true", help="continue --out, with more repeats or tasks if you like")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--min-pass-rate", type=number(float, 0, 1), metavar="X", help="exit 4 below this fraction")
    arguments.add_runner_arguments(parser)
    arguments.add_force_argument(parser)
    add_policy_arguments(parser, reward_profile="rl")
    add_external_arguments(parser)


def run_measure(args: Namespace) -> Exit:
    """Measure a checkpoint: its pass rate, with an interval and the noise floor."""
    if args.resume and not args.out:
        raise arguments.UsageError("--resume needs --out")
    with (
        player_from(args, error_rate=0.3) as player,
        arguments.servers_from(args, hosted=player is None, policy=Solver(0.3)) as servers,
        arguments.runner_from(args, servers, player, include_trajectory=True) as runner,
    ):
        resuming = args.out if args.resume else None
        tasks = choose_tasks(servers[0].base_url, runner.tasks(), **arguments.task_filters(args), resuming=resuming)
        options = {name: getattr(args, name) for name in ("repeats", "label", "out", "resume")}
        try:
            with progress(runner):
                summary = measure(runner, tasks=tasks, **options).summary
        except KeyboardInterrupt:
            if args.out:
                note(f"{args.out} has every finished episode; add --resume to go on")
            raise

    if args.json:
        say_json(summary.to_json())
    else:
        say(arguments.with_flags(figures(summary), args))
    for warning in summary.warnings:
        note(f"warning: {warning}")
    if summary.pass_rate is None or not summary.graded:
        note("error: no episode was graded")
        return Exit.FAILED
    below = args.min_pass_rate is not None and summary.pass_rate < args.min_pass_rate - 1e-12
    if below:
        note(f"the pass rate {summary.pass_rate:.4f} is below --min-pass-rate {args.min_pass_rate:g}")
    return Exit.UNGRADED if summary.missing else Exit.BELOW_GATE if below else Exit.DONE


_EXITS = {"passed": Exit.DONE, "failed": Exit.BELOW_GATE, "undecided": Exit.UNGRADED}


def add_compare_flags(parser: ArgumentParser) -> None:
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


def run_compare(args: Namespace) -> Exit:
    """Say whether one run is better than another, task by task, or which of many is the best."""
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


def add_report_flags(parser: ArgumentParser) -> None:
    runs = "run logs from `measure --out` or GraphJin's run folders, oldest first, and a collector's training logs"
    parser.add_argument("runs", nargs="+", metavar="RUN", help=runs)
    parser.add_argument("--out", default="report.html", metavar="FILE", help="default: report.html")
    keep = "whose transcripts to keep, if they do not all fit; repeatable"
    parser.add_argument("--task", action="append", default=[], help=f"a slug or task id {keep}")
    parser.add_argument("--step", action="append", default=[], type=int, metavar="N", help=f"a training step {keep}")


def run_report(args: Namespace) -> Exit:
    """Write one self-contained HTML page about run logs and training logs."""
    report(args.runs, args.out, tasks=args.task, steps=args.step)
    say(f"wrote {args.out}")
    return Exit.DONE


def add_rows_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run log from `measure --out`, or a folder of `graphjin eval`")
    parser.add_argument("--out", default="-", metavar="FILE", help="default: standard output")
    parser.add_argument("--format", choices=FORMATS, help="default: csv, unless --out ends in .jsonl, .ndjson or .json")


def run_rows(args: Namespace) -> Exit:
    """Write one row for each final attempt of a run, as CSV or JSON Lines."""
    by_name = "jsonl" if args.out.lower().endswith((".jsonl", ".ndjson", ".json")) else "csv"
    lines = lines_of(load_run(args.run).rows(), args.format or by_name)
    if args.out == "-":
        for line in lines:
            say(line)
    else:
        with replacing(args.out, [args.run]) as file:
            file.writelines(f"{line}\n".encode() for line in lines)
    return Exit.DONE
