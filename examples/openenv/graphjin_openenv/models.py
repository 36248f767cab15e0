"""What crosses the wire. Nothing here can hold a task's right answer."""

from __future__ import annotations

from typing import Any, Literal

from openenv.core.env_server import Action, Observation, State
from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError


class GraphJinAction(Action):
    """A call of `tool` with `arguments`, or the `answer` that ends the episode."""

    tool: str | None = None
    arguments: dict[str, Any] = Field(default_factory=dict)
    answer: str | None = None
    status: Literal["answered", "blocked", "needs_clarification"] = "answered"

    @model_validator(mode="after")
    def _tool_or_answer(self) -> GraphJinAction:
        if (self.tool is None) == (self.answer is None):
            # OpenEnv cannot serialize a ValueError, and would end the session.
            raise PydanticCustomError("tool_or_answer", "give either a tool or an answer")
        return self


class GraphJinObservation(Observation):
    """`reward` is None until the episode is done. It is the one to train on, so a gamed answer gets 0."""

    prompt: str = Field(default="", description="After a reset: the task")
    turns: list[dict[str, Any]] = Field(default_factory=list, description="After a reset: the chat before the prompt")
    tools: list[dict[str, Any]] = Field(default_factory=list, description="After a reset: tools, in OpenAI's format")
    result: str = Field(default="", description="After a tool call: what it returned")
    is_error: bool = Field(default=False, description="After a tool call: whether the call itself was wrong")
    passed: bool | None = Field(default=None, description="After the answer: whether the episode passed")
    server_reward: float | None = Field(default=None, description="After the answer: the reward, even if it was gamed")


class GraphJinState(State):
    task_id: str | None = None
