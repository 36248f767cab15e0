"""Serve a GraphJin server's external episodes to OpenEnv clients."""

from __future__ import annotations

import argparse
import functools
import os
import threading

import uvicorn
from fastapi import FastAPI
from openenv.core.env_server import create_fastapi_app

from graphjin_env import Environment, Pool

from ..models import GraphJinAction, GraphJinObservation, GraphJinState
from .environment import GraphJinEnvironment

URL = os.environ.get("GRAPHJIN_ENV_URL") or "http://127.0.0.1:8090"
SESSIONS = 64
WAIT_SECONDS = 50.0  # OpenEnv's client gives up on a reply after 60


def build_app(server: str | Environment, *, sessions: int = SESSIONS, wait: float = WAIT_SECONDS) -> FastAPI:
    """The app has no web interface, whose one shared episode would hold a world that no session gives back."""
    connect, connecting = functools.cache(lambda: Pool(server)), threading.Lock()

    def pool() -> Pool:
        """Made at the first reset, so that the app can start before the GraphJin server does."""
        with connecting:
            return connect()

    return create_fastapi_app(
        functools.partial(GraphJinEnvironment, pool, wait),
        GraphJinAction,
        GraphJinObservation,
        max_concurrent_envs=sessions,
        env_name="graphjin_openenv",
        state_cls=GraphJinState,
    )


app = build_app(URL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default=URL, metavar="URL", help="the GraphJin server, started with --external")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--sessions", type=int, default=SESSIONS, help="how many sessions may be open at once")
    parser.add_argument("--wait", type=float, default=WAIT_SECONDS, help="seconds that a reset waits for a world")
    args = parser.parse_args()
    uvicorn.run(build_app(args.env, sessions=args.sessions, wait=args.wait), host=args.host, port=args.port)


if __name__ == "__main__":
    main()
