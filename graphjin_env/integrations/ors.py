"""External episodes as an Open Reward Standard environment, for `ors-sdk` and `openreward` alike."""

from __future__ import annotations

import copy
import dataclasses
import importlib
from collections.abc import Awaitable, Callable, Mapping
from importlib.util import find_spec
from typing import Any

from .. import InvalidRequest, Lease, Pool, Task
from . import refuse_held_out, refuse_shared_tasks
from ._external import IDLE_TIMEOUT, RemoteLease, opening_messages, preview, require_pool, require_settings

__all__ = ["environment", "serve"]

_SDK_MODULES = {"openreward": "openreward.environments", "ors-sdk": "ors"}
_INSTALLED = [sdk for sdk, module in _SDK_MODULES.items() if find_spec(module.partition(".")[0])]
if not _INSTALLED:
    raise ImportError("graphjin_env.integrations.ors needs an SDK: pip install ors-sdk (or openreward)", name="ors")

from pydantic import BaseModel  # type: ignore[import-not-found]  # noqa: E402

_HOW_TO_ANSWER = "Give your final reply by calling submit_answer, which ends the episode."


class _Answer(BaseModel):  # type: ignore[misc]
    answer: str


def environment(
    train: Pool | None = None,
    eval: Pool | None = None,
    *,
    sdk: str | None = None,
    system: str | None = None,
    wait: float | None = None,
    idle_timeout: float = IDLE_TIMEOUT,
) -> type:
    """An `Environment` class named graphjin, for `serve` or the SDK's `Server`. Listing its tools takes one lease.

        serve(environment(train=Pool(train_url), eval=Pool(eval_url)))

    `train` and `eval` serve the splits of those names. `sdk` is "openreward" or "ors-sdk", by default the first that
    is installed. `system` replaces the default instructions. A session waits up to `wait` seconds for a world, and
    loses it after `idle_timeout` seconds without a call.
    """
    if sdk not in (None, *_INSTALLED):
        raise InvalidRequest(f"sdk must be one that is installed ({', '.join(_INSTALLED)}), not {sdk!r}")
    require_settings(system, idle_timeout)
    ors: Any = importlib.import_module(_SDK_MODULES[sdk or _INSTALLED[0]])
    pools = {split: require_pool(split, pool) for split, pool in (("train", train), ("eval", eval)) if pool is not None}
    splits = _tasks_by_split(pools)
    pool_of = {task.task_id: pools[split] for split, tasks in splits.items() for task in tasks}

    class GraphJin(ors.Environment):  # type: ignore[misc]
        # There is no `setup`: ors-sdk skips `teardown` for a session that is deleted during it.
        def __init__(self, task_spec: Mapping[str, Any], secrets: object = None) -> None:
            super().__init__(task_spec)
            if (task_id := str(task_spec.get("task_id"))) not in pool_of:
                raise InvalidRequest(f"task_spec needs the task_id of a task in {' or '.join(splits)}, not {task_id}")
            self.episode = RemoteLease(pool_of[task_id], task_id, wait, idle_timeout)
            self.answered = False

        @classmethod
        def name(cls) -> str:
            return "graphjin"

        @classmethod
        def list_splits(cls) -> list[str]:
            return list(splits)

        @classmethod
        def list_tasks(cls, split: str) -> list[dict[str, Any]]:
            return [dataclasses.asdict(task) for task in splits[split]]

        async def get_prompt(self) -> list[Any]:
            instructions, *earlier, question = await self.opening()
            turns = [(role, f"{role}: {text}") for role, text in earlier]
            return [ors.TextBlock(text=f"{text}\n\n") for _, text in (instructions, *turns)] + blocks(question[1])

        async def get_messages(self) -> list[Any]:
            """The prompt with its roles, which only openreward asks for."""
            return [ors.Message(role=role, blocks=blocks(text)) for role, text in await self.opening()]

        async def opening(self) -> list[tuple[str, str]]:
            await self.episode.open()
            chat = await self.episode.run(lambda lease: opening_messages(lease, system, _HOW_TO_ANSWER))
            return [(message["role"], message["content"]) for message in chat]

        async def teardown(self) -> None:
            await self.episode.close()

    def blocks(text: str) -> list[Any]:
        return [ors.TextBlock(text=text)]

    def add_tool(name: str, description: str, model: type, run: Callable[[Any, Any], Awaitable[Any]]) -> None:
        """The SDKs find a tool by its method's name, docstring and annotations."""
        run.__doc__, run.__annotations__ = description, {"arguments": model, "return": ors.ToolOutput}
        setattr(GraphJin, name, ors.tool(run))

    def forward(name: str) -> Callable[[Any, Any], Awaitable[Any]]:
        async def call(self: GraphJin, arguments: Any) -> Any:
            return ors.ToolOutput(blocks=blocks(await self.episode.call(name, arguments.model_extra)))

        return call

    async def submit_answer(self: GraphJin, arguments: _Answer) -> Any:
        if not self.episode.ended and (objection := (await self.episode.open()).check_reply(arguments.answer)):
            return ors.ToolOutput(blocks=blocks(objection))
        grade = await self.episode.answer(arguments.answer)
        if self.answered:  # a client that adds up rewards would count this one twice
            raise InvalidRequest("the episode has been answered")
        self.answered = True
        verdict = {"reward": grade.reward, "metadata": grade.figures}
        return ors.ToolOutput(blocks=blocks("Your answer was submitted."), finished=True, **verdict)

    some_task, its_pool = next(iter(pool_of.items()))
    for tool in (offer["function"] for offer in preview(its_pool, some_task, Lease.openai_tools, wait)):
        add_tool(tool["name"], tool["description"], _unchecked(tool["parameters"]), forward(tool["name"]))
    add_tool("submit_answer", "Give your final reply. This ends the episode.", _Answer, submit_answer)
    return GraphJin


def serve(environment: type, host: str = "127.0.0.1", port: int = 8080) -> None:
    """Serve what `environment` returned until interrupted. The SDKs' own `run` listens on every interface."""
    for sdk in _INSTALLED:
        ors = importlib.import_module(_SDK_MODULES[sdk])
        if isinstance(environment, type) and issubclass(environment, ors.Environment):
            ors.Server([environment]).run(host=host, port=port)
            return
    raise InvalidRequest(f"serve takes the class that environment() returns, not {environment!r:.80}")


def _tasks_by_split(pools: Mapping[str, Pool]) -> dict[str, list[Task]]:
    """Refuses pools with which held-out tasks would be trained on."""
    splits = {split: pool.tasks() for split, pool in pools.items()}
    if not splits or not all(splits.values()):
        raise InvalidRequest("environment needs a train pool, an eval pool or both, and each must serve a task")
    if "train" in pools:
        refuse_held_out(pools["train"], "pass the pool as `eval`")
    refuse_shared_tasks(splits.get("train", []), splits.get("eval", []))
    return splits


def _unchecked(schema: Mapping[str, Any]) -> type:
    """A model that advertises the world's schema and accepts anything, so that the world judges each call itself."""

    class Arguments(BaseModel, extra="allow"):  # type: ignore[misc, call-arg]
        @classmethod
        def model_json_schema(cls, *_: Any, **__: Any) -> dict[str, Any]:
            return copy.deepcopy(dict(schema))

    return Arguments
