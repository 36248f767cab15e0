"""Choosing the steps that teach the right thing, and writing them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import os
import pickle
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from .._core.storage.files import replacing
from .._core.storage.jsonl import BadRecord, Path
from .._core.types.failures import require_count, require_finite
from .._core.types.values import AGENT_STAGE, STEP_STAGES
from ..client import Environment
from ..errors import GraphJinError, InvalidRequest
from ._holdout import judge, read_split
from ._sources import SeenTask, Source, read_sources
from ._step import Options, Step
from ._summary import Summary, count_kept, count_read

FORMATS = ("messages", "prompt-completion")
TARGETS = ("json", "program")
STAGES = (*STEP_STAGES, AGENT_STAGE)
REASONING_FIELDS = ("reasoning_content", "thinking")


def convert(
    paths: Path | Iterable[Path],
    out: Path = "-",
    *,
    format: str = "messages",
    target: str = "json",
    min_reward: float = 1.0,
    include_failed: bool = False,
    allow_eval_side: bool = False,
    holdout: Path | Environment | None = None,
    stage: str | None = None,
    best_of: int | None = None,
    dedupe: bool = False,
    drop_errors: bool = False,
    skip_bad_lines: bool = False,
    keep_reasoning: bool = False,
    metadata: bool = True,
    reasoning_field: str | None = None,
    split_calls: bool = False,
) -> Summary:
    """Write one record to `out` for each usable model step in `paths`, which are exports or run logs.

    An episode of `chat_agent` is one record with `tools`, or one for each model call as "prompt-completion".
    "-" is standard input or output. A file appears whole or not at all. If nothing is kept, it raises
    GraphJinError with the summary as its message. Adding a filter never brings in a record.

    Args:
        format: "messages", or "prompt-completion", for which TRL masks the prompt.
        target: "json" is the completion as the server parses it, and "program" is the bare JavaScript.
        min_reward: Drop episodes with a lower reward.
        include_failed: Keep episodes that did not pass.
        allow_eval_side: Keep the tasks that an input has on the held-out side.
        holdout: Drop the eval tasks of a split: "auto:0.8", a split file, or the eval server or its URL.
        stage: Keep only this stage's steps. Those of `chat_agent` have the stage "agent".
        best_of: Keep only this many of each task's best episodes, which are chosen whatever the other filters are.
        dedupe: Drop steps that repeat an earlier one exactly.
        drop_errors: Drop programs that are seen to have failed, and a chat's tool calls that failed.
        skip_bad_lines: Count damaged records and go on.
        keep_reasoning: Put a completion's thought before it, between <think> and </think>.
        metadata: Give each record its `reward`, `task_id` and `stage`. Some fine-tuning services refuse them.
        reasoning_field: Keep a thought in this field of its message: "reasoning_content", or "thinking" for gpt-oss.
        split_calls: Write a turn with several tool calls as a turn for each, which every chat template can show.
    """
    paths = [paths] if isinstance(paths, (str, os.PathLike)) else list(paths)
    stage = None if stage == "all" else stage
    for name, value, allowed in [
        ("format", format, FORMATS),
        ("target", target, TARGETS),
        ("stage", stage, STAGES),
        ("reasoning_field", reasoning_field, REASONING_FIELDS),
    ]:
        if value is not None and value not in allowed:
            raise InvalidRequest(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    if min_reward != -math.inf:  # Minus infinity is allowed, and keeps every reward.
        min_reward = require_finite("min_reward", min_reward)
    if best_of is not None:
        best_of = require_count("best_of", best_of)
    for path in paths:
        if path != "-" and stat.S_ISDIR(os.stat(path).st_mode):  # A missing file too fails before the others are read.
            raise InvalidRequest(f"{path} is a directory; give the file that `graphjin eval export` writes")

    split, thought_place = read_split(holdout), reasoning_field or ("content" if keep_reasoning else None)
    filters = min_reward, include_failed, stage, best_of, dedupe, drop_errors, skip_bad_lines
    options = Options(format, target, metadata, thought_place, split_calls, *filters)
    inputs = [*paths, holdout] if isinstance(holdout, (str, os.PathLike)) else paths
    with contextlib.nullcontext() if out == "-" else replacing(out, inputs) as file:
        # A later record can hold out an earlier task, so the episodes wait on disk. That is slow, so a single file
        # is first converted as it is read, and again only if it turns out to hold a task out.
        is_single_file = len(paths) == 1 and paths[0] != "-" and os.path.isfile(paths[0])
        if file and os.path.isfile(file.name) and is_single_file and holdout is None and not best_of:
            trial = _Conversion(options, file)
            trial.write(trial.read(paths), {}, None)
            if trial.summary.records and not judge(trial.seen, split, allow_eval_side)[0]:
                return trial.summary
            file.truncate(file.seek(0))
        conversion = _Conversion(options, file)
        with tempfile.TemporaryFile() as spool:
            for source in conversion.read(paths):
                pickle.dump(source, spool)
            held_out, covered = judge(conversion.seen, split, allow_eval_side)
            spool.seek(0)
            sources = (pickle.load(spool) for _ in iter(spool.peek, b""))
            conversion.write(sources, held_out, None if holdout is None else covered)
        if not conversion.summary.records:
            raise GraphJinError(f"nothing was kept\n{conversion.summary}")
    return conversion.summary


class _Conversion:
    def __init__(self, options: Options, file: IO[bytes] | None) -> None:
        self._options, self._file, self.summary = options, file, Summary()
        self.seen: set[SeenTask] = set()
        self._best: dict[str, list[tuple[bool, float, int, int]]] = {}  # by task id; each ends in its episode's number
        self._taught: set[bytes] = set()

    def read(self, paths: list[Path]) -> Iterator[Source]:
        """Each episode, with the filters applied that need no other episode."""
        options, number = self._options, 0
        for source in (source for path in paths for source in read_sources(path, options, self.seen)):
            if isinstance(source, BadRecord):
                if not options.skip_bad_lines:
                    raise source
                count_read(self.summary, source)
                continue
            # Rank it before the filters. Otherwise, an episode that a filter drops would make room for the next best.
            teaches = any(step.prompt and not step.refusal for step in source.steps) or "failed_call" in source.left_out
            if options.best_of and teaches and not source.refusal and not source.gamed:
                task_id, rank = source.task.task_id, (not source.passed, -source.reward, source.model_calls, number)
                self._best[task_id] = sorted([*self._best.get(task_id, []), rank])[: options.best_of]
            source.refusal = source.refusal or self._episode_refusal(source)
            _drop_steps(source, self._step_refusal)
            number += 1
            yield source

    def write(self, sources: Iterable[Source], held_out: dict[str, str], covered: set[str] | None) -> None:
        best = {rank[-1] for ranks in self._best.values() for rank in ranks}
        for number, source in enumerate(sources):
            is_beaten = self._options.best_of and source.steps and number not in best
            source.refusal = held_out.get(source.task.task_id) or source.refusal or ("best_of" if is_beaten else "")
            _drop_steps(source, self._repeats)
            count_read(self.summary, source)
            if source.steps:
                is_side_known = bool(source.task.side) if covered is None else source.task.task_id in covered
                count_kept(self.summary, source, is_side_known=is_side_known)
            for step in source.steps:
                line = _line(source, step, self._options)
                if self._file:
                    self._file.write(line.encode())
                else:
                    sys.stdout.write(line)

    def _episode_refusal(self, source: Source) -> str:
        if source.reward < self._options.min_reward - 1e-7:  # 0.7 + 0.2 + 0.1 is a hair under 1; a float32 is coarser
            return "low_reward"
        if not source.passed and not self._options.include_failed:
            return "failed"
        return source.gamed or ("" if source.steps or source.left_out else "no_steps")

    def _step_refusal(self, step: Step) -> str:
        if self._options.stage not in (None, step.stage):
            return "other_stage"
        return step.refusal or ("no_prompt" if not step.prompt else "error" if step.is_error else "")

    def _repeats(self, step: Step) -> str:
        if self._options.dedupe:
            digest = hashlib.sha256(json.dumps([step.prompt, step.answer, step.tools]).encode()).digest()[:16]
            if digest in self._taught:
                return "duplicate"
            self._taught.add(digest)
        return ""


def _drop_steps(source: Source, why: Callable[[Step], str]) -> None:
    """Take out each step for which `why` gives a reason. An episode that is refused as a whole keeps no step."""
    reasons = [] if source.refusal else [why(step) for step in source.steps]
    source.left_out += filter(None, reasons)
    source.steps = [step for step, reason in zip(source.steps, reasons, strict=False) if not reason]


def _line(source: Source, step: Step, options: Options) -> str:
    """Encoding each system message anew would take a third of the time. So a null stands in for it until the end."""
    first, *later = step.prompt
    prompt, answer = [None, *later], [step.answer]
    record: dict[str, Any] = (
        {"messages": prompt + answer} if options.format == "messages" else {"prompt": prompt, "completion": answer}
    )
    if step.tools:
        record["tools"] = step.tools
    if options.metadata:
        record |= {"reward": source.reward, "task_id": source.task.task_id, "stage": step.stage}
    opening = _encode_system_message(first["content"]) if first["role"] == "system" else _encode(first)
    return _encode(record).replace("null", opening, 1) + "\n"


@functools.lru_cache(128)  # It can differ by stage, database and caller's role.
def _encode_system_message(content: str) -> str:
    return _encode({"role": "system", "content": content})


def _encode(value: Any) -> str:
    """JSON in ASCII, so that no reader takes U+2028 for the end of a line.

    Arrow refuses a whole file for one lone surrogate, so it becomes U+FFFD.
    """
    if "\\ud" not in (text := json.dumps(value)):
        return text
    mended = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return json.dumps(json.loads(mended))
