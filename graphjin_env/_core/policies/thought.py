"""Separates a reasoning model's thought from its answer, which is all that the environment can parse."""

from __future__ import annotations

import dataclasses
import json

from ..types.completion import Completion

_OPENING, _CLOSING = "<think>", "</think>"


def with_thought_apart(completion: Completion) -> Completion:
    """The completion with a leading thought moved to `reasoning`. One that has `reasoning` is left as it is."""
    if _OPENING not in completion.text and _CLOSING not in completion.text:
        return completion
    text = completion.text.lstrip()
    thought, closed, answer = text.removeprefix(_OPENING).partition(_CLOSING)
    # Some chat templates put the opening tag in the prompt. But a closing tag can also be part of an answer.
    is_answer = closed and text.startswith(("{", "[", '"', "```")) and (_is_json(text) or not _is_json(answer))
    if completion.reasoning is None and (text.startswith(_OPENING) or (closed and not is_answer)):
        return dataclasses.replace(completion, text=answer.lstrip(), reasoning=thought.strip())
    return completion


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
