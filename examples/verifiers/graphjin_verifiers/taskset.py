"""The tasks that a server serves, and the reward of each rollout."""

import os
from collections.abc import Iterator
from typing import Literal

import verifiers.v1 as vf
from pydantic import field_validator

from graphjin_env import StepEnvironment

URL_VARIABLE = "GRAPHJIN_ENV_URL"
GRADE_KEY = "graphjin"  # in `trace.info`, and only if the episode has a reward


class GraphJinData(vf.TaskData):
    id: str
    category: str
    difficulty: str
    reward_profile: str | None = None


class GraphJinTaskConfig(vf.TaskConfig):
    url: str | None = None
    """The server, started with --step. The default is $GRAPHJIN_ENV_URL, then http://127.0.0.1:8090."""

    @field_validator("url")
    @classmethod
    def _has_no_credentials(cls, url: str | None) -> str | None:
        if url and "@" in url:
            raise ValueError(f"verifiers saves its options, so put a URL with credentials in ${URL_VARIABLE}")
        return url

    @property
    def resolved_url(self) -> str:
        return self.url or os.environ.get(URL_VARIABLE) or "http://127.0.0.1:8090"


class GraphJinTask(vf.Task[GraphJinData, vf.State, GraphJinTaskConfig]):
    @property
    def key(self) -> str:
        return self.data.id

    def runtime_env(self) -> dict[str, str]:
        # A URL can hold credentials, so it stays out of the task's data, which every trace records.
        return {URL_VARIABLE: self.config.resolved_url}

    @vf.reward
    async def graphjin(self, trace: vf.Trace) -> float:
        # verifiers also scores a rollout that a timeout cut short. That is a fault, and must not count as 0.
        if GRADE_KEY not in trace.info:
            raise RuntimeError(f"no grade: the rollout stopped before its episode ended ({trace.stop_condition})")
        return float(trace.info[GRADE_KEY]["reward"])

    @vf.metric
    async def passed(self, trace: vf.Trace) -> dict[str, float]:
        grade = trace.info.get(GRADE_KEY, {})
        return {name: float(grade[name]) for name in ("passed", "server_reward") if name in grade}


class GraphJinTasksetConfig(vf.TasksetConfig):
    task: GraphJinTaskConfig = GraphJinTaskConfig()
    reward_profile: Literal["rl", "benchmark"] | None = None
    """The default is the server's."""


class GraphJinTaskset(vf.Taskset[GraphJinTask, GraphJinTasksetConfig]):
    def load(self) -> Iterator[GraphJinTask]:
        with StepEnvironment(self.config.task.resolved_url) as server:
            tasks = server.tasks()
        for task in tasks:
            data = GraphJinData(
                id=task.task_id,
                name=task.slug,
                prompt=task.prompt,
                category=task.category,
                difficulty=task.difficulty,
                reward_profile=self.config.reward_profile,
            )
            yield GraphJinTask(data, self.config.task)
