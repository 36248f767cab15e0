"""OpenEnv's client, with this environment's types."""

from __future__ import annotations

from typing import Any

from openenv.core import EnvClient
from openenv.core.client_types import StepResult

from .models import GraphJinAction, GraphJinObservation, GraphJinState


class GraphJinEnv(EnvClient[GraphJinAction, GraphJinObservation, GraphJinState]):
    """One session. A step that meets a fault raises RuntimeError."""

    def _step_payload(self, action: GraphJinAction) -> dict[str, Any]:
        return action.model_dump()

    def _parse_result(self, payload: dict[str, Any]) -> StepResult[GraphJinObservation]:
        reward, done = payload["reward"], payload["done"]
        observation = GraphJinObservation(**payload["observation"], reward=reward, done=done)
        return StepResult(observation=observation, reward=reward, done=done)

    def _parse_state(self, payload: dict[str, Any]) -> GraphJinState:
        return GraphJinState(**payload)
