"""Serve a fake OpenAI-compatible policy that always answers with one program."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import NoReturn

from ..sandbox import PolicyServer
from ._arguments import program_from
from ._sandbox import serve


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--listen", default="127.0.0.1:8099", metavar="HOST:PORT", help="default: %(default)s")
    parser.add_argument("--program", metavar="FILE", help="JavaScript (default: a program that counts the accounts)")


def run(args: Namespace) -> NoReturn:
    serve("fake policy", lambda: PolicyServer(program_from(args.program), listen=args.listen))
