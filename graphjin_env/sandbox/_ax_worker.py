"""The process that runs model-written JavaScript for the Ax engine. It is started as a script, by `_ax.Worker`.

It reads one JSON request a line, and answers each with a `result` and a `snapshot` of the variables, or with `failed`.
Before that it may send any number of `tool` calls, each of which is answered by one line. QuickJS has no files,
network or environment, so those calls are all that a program can reach.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import signal
import sys
import threading
import time
from typing import Any

TOOLS = ("query_catalog", "execute_graphql", "graphql_help")
CPU_SECONDS = 2
MEMORY_MIB = 128


def main(parent: int) -> None:
    import resource

    from axllm.runtime_quickjs import AxQuickJsCodeRuntime

    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS refuses this one, and QuickJS's own limit still holds
        resource.setrlimit(resource.RLIMIT_AS, (8 * MEMORY_MIB * 2**20,) * 2)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    runtime = AxQuickJsCodeRuntime()
    for name in TOOLS:
        runtime.register_callable(name, functools.partial(_call_tool, name))
    runtime.register_callable("used", lambda _: None)  # Ax's own would replace the result of `final`, and then fail.

    session: Any = None
    for line in sys.stdin:
        action, argument = json.loads(line)
        # The signal ends the process. It counts CPU time, so that a busy machine does not change a grade.
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        result = None
        try:
            if action == "open":
                session = runtime.create_session(argument)
                session.ctx.set_memory_limit(MEMORY_MIB * 2**20)
            elif action == "patch":
                session.patch_globals(argument)
            else:
                result = session.execute(argument)
            _send({"result": result, "snapshot": session.snapshot_globals()})
        except Exception as error:  # such as a circular value given to `final`
            _send({"failed": str(error)[:300] or repr(error)})
        signal.setitimer(signal.ITIMER_PROF, 0)


def _call_tool(name: str, arguments: object) -> object:
    _send({"tool": name, "arguments": arguments})
    return json.loads(sys.stdin.readline())


def _send(message: object) -> None:
    print(json.dumps(message), flush=True)


def _exit_with(parent: int) -> None:
    """The end of stdin is not enough, because a fork of the parent can keep the pipe open."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
