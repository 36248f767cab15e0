"""The command `doctor`."""

from __future__ import annotations

import contextlib
import dataclasses
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._core import __version__
from .._core.episodes.attempt import Attempt
from .._core.episodes.lease import Lease, play_external
from .._core.episodes.session import MAX_TURNS, play_step
from .._core.transport.endpoint import Endpoint, endpoint_for
from .._core.types import server_info
from .._core.types.episode import Episode
from .._core.types.server_info import lookup, pool_size, side
from .._core.types.values import STEP_STAGES, Task
from ..client import Environment, play_hosted
from ..errors import EpisodeGone, FailureKind, GraphJinError
from ..sandbox._policy_server import fixed_completion
from . import _arguments as arguments
from ._arguments import add_model_arguments, policy_from
from ._policy_doctor import PolicyDiagnosis, diagnose_policy
from ._terminal import Exit, say, say_if_sandbox, say_json

_KNOWN_REWARD_VERSION = "graphjin.eval.reward/v7"
_REPLICA_PROBES = 8

# Each finding's level and remedy.
FINDINGS = {
    "server_down": ("problem", "start it, or check --env; `docker logs` says why a container stopped"),
    "not_an_environment": ("problem", "check the port and path prefix, and pass a proxy's credentials with --header"),
    "no_tasks": ("problem", "check GJ_ENV_SPLIT and GJ_ENV_SIDE"),
    "replicas": ("problem", "give each server its own address, and list them all with --env"),
    "busy_pool": ("problem", "wait for other clients (idle episodes go after 5 minutes), or raise -e GJ_ENV_POOL"),
    "no_policy": (
        "problem",
        "add -e GJ_AGENT_PROVIDER=openai-compatible -e GJ_AGENT_BASE_URL=http://host.docker.internal:PORT/v1 "
        "-e GJ_AGENT_MODEL=NAME -e GJ_AGENT_API_KEY_ENV=POLICY_KEY -e POLICY_KEY=KEY",
    ),
    "policy_unreachable": (
        "problem",
        "a container cannot reach the host's 127.0.0.1: have the policy listen on 0.0.0.0, add "
        "--add-host=host.docker.internal:host-gateway and -e GJ_AGENT_BASE_URL=http://host.docker.internal:PORT/v1",
    ),
    "episode_timeout": ("problem", "raise --timeout: a real model takes about a minute, and sometimes three"),
    "episode_failed": ("problem", "see the server's log, and report this output of `doctor --json` if it is clean"),
    "unexpected_reply": ("warning", "the protocol may have changed: report this output of `doctor --json`"),
    "catalog_mismatch": ("warning", "serve the database that the suite was made for, or generate the suite again"),
    "unknown_reward_version": ("warning", "compare its results with no others, and look for a newer graphjin-env"),
    "nothing_held_out": ("warning", "run two servers with -e GJ_ENV_SPLIT=auto:0.8, and GJ_ENV_SIDE=train and eval"),
    "clock_not_frozen": ("warning", "start the server with --freeze-time"),
    "hosted_on_step": ("note", "drive it with a policy (--policy), or run a second server without GJ_ENV_STEP"),
    "step_off": ("note", "to train through it, add -e GJ_ENV_STEP=true (--step)"),
    "external_off": ("note", "to bring your own agent, add -e GJ_ENV_EXTERNAL=true (--external)"),
}


def add_doctor_flags(parser: ArgumentParser) -> None:
    arguments.add_server_arguments(parser)
    add = parser.add_argument
    add("--timeout", type=arguments.duration, default=120.0, metavar="S", help="for each check (default 120)")
    add("--json", action="store_true", help="print one JSON object, for a bug report")
    add_model_arguments(parser, "a model's endpoint to check, even if the server is down")


def run_doctor(args: Namespace) -> Exit:
    """Check a server, with one episode in each mode, and a model's endpoint. Say what to change."""
    policy = policy_from(args, timeout=args.timeout, retries=0)
    with arguments.urls_from(args, step=True, external=True) as (url,):
        found = diagnose(url, dict(args.header), wait=args.wait, timeout=args.timeout)
    if not args.json:
        _say_server(found)
    endpoint = diagnose_policy(policy) if policy else None
    ok = found.ok and (endpoint is None or endpoint.ok)
    if args.json:
        say_json(dataclasses.asdict(found) | ({"ok": ok, "policy": dataclasses.asdict(endpoint)} if endpoint else {}))
    elif endpoint:
        _say_policy(endpoint)
    return Exit.DONE if ok else Exit.FAILED


@dataclass
class Diagnosis:
    url: str
    client_version: str = __version__
    ok: bool = False  # some mode gives graded episodes
    health: dict[str, Any] = field(default_factory=dict)
    modes: dict[str, str] = field(default_factory=dict)
    findings: list[dict[str, str]] = field(default_factory=list)

    def add(self, code: str, message: object) -> None:
        level, remedy = FINDINGS[code]
        self.findings.append({"code": code, "level": level, "message": str(message), "remedy": remedy})

    def has(self, *codes: str) -> bool:
        return any(finding["code"] in codes for finding in self.findings)


def diagnose(url: str, headers: Mapping[str, str], *, wait: float, timeout: float) -> Diagnosis:
    # A new connection for each request, so that a load balancer shows all of its replicas.
    environment = Environment(url, timeout, {**headers, "Connection": "close"})
    server = endpoint_for(environment)
    found = Diagnosis(server.url)
    try:
        found.health = environment.wait_until_ready(min(wait, timeout))
        if not pool_size(found.health):
            raise GraphJinError(f"{server.url}/health gives no pool size")
        tasks = server.tasks()
        _check_health(found, [environment.health() for _ in range(_REPLICA_PROBES)])
    except GraphJinError as error:
        answered = error.kind in (FailureKind.REFUSED, FailureKind.BAD_REPLY)
        found.add("not_an_environment" if answered else "server_down", error)
        return found
    if not tasks:
        found.add("no_tasks", "the server serves no tasks")
        return found
    task = min(tasks, key=lambda task: (task.writes, task.category == "refusal"))  # one that changes nothing
    for mode in "step", "external", "hosted":
        found.modes[mode] = _check_mode(found, server, mode, task)
    return found


def _check_health(found: Diagnosis, again: list[dict[str, Any]]) -> None:
    health = found.health
    for other in again:
        if differences := server_info.differences(_traits(health), _traits(other)):
            found.add("replicas", f"several servers answer at this address: they differ in {', '.join(differences)}")
            break
    if health.get("reward_version") != _KNOWN_REWARD_VERSION and not server_info.is_sandbox(health):
        found.add("unknown_reward_version", f"this client has not seen the reward {health.get('reward_version')}")
    if lookup(health, "capabilities.catalog_match") is False:
        found.add("catalog_mismatch", "catalog_match is false: the answers were computed for another schema")
    if "capabilities" in health and not lookup(health, "capabilities.freeze_time"):  # An older server does not say.
        found.add("clock_not_frozen", 'the clock runs, so the right answer to a question about "today" changes daily')
    if side(health) is None:
        found.add("nothing_held_out", "nothing is held out, so a measurement here includes the training tasks")


def _traits(health: dict[str, Any]) -> dict[str, Any]:
    """What tells one server from its replica."""
    its_own = {key: lookup(health, key) for key in ("workers", "capabilities.boot_ms")}
    return server_info.identity(health, None) | its_own


def _check_mode(found: Diagnosis, server: Endpoint, mode: str, task: Task) -> str:
    """Run one episode if the mode can work, and say how it went."""
    if mode == "hosted" and (server_info.serves(found.health, "step") or found.modes["step"].startswith("graded")):
        found.add("hosted_on_step", f"the server {server_info.HOSTED_ON_STEP}")
        return "cannot work"
    if mode != "hosted" and server_info.serves(found.health, mode) is False:
        found.add(f"{mode}_off", f"{mode} mode is off")
        return "off"
    if found.has("busy_pool") or (found.has("replicas") and mode != "hosted"):
        return "not tried"

    attempt = Attempt(task)
    try:
        with attempt.limited_to(server.timeout):
            if mode == "step":
                episode = play_step(server, attempt, policy=lambda _: fixed_completion(None), max_turns=MAX_TURNS)
            elif mode == "external":
                episode = play_external(server, attempt, agent=_count_accounts)
            else:
                episode = play_hosted(server, attempt, include_trajectory=False)
    except GraphJinError as error:
        return _explain_error(found, server, mode, attempt, error)

    errors = (episode.response or {}).get("errors")
    is_the_models = episode.error is not None and episode.error.suspect
    if mode == "hosted" and episode.status == "error" and not is_the_models:
        unreachable = episode.error is not None and episode.error.kind is FailureKind.ENVIRONMENT_FAILURE
        cause = episode.error.message if episode.error else errors or "it gave no reason"
        found.add("policy_unreachable" if unreachable else "no_policy", f"the server got no completion: {cause}")
    elif not episode.graded:
        found.add("episode_failed", f"the {mode} episode was not graded: {episode.error}")
    else:
        for surprise in dict.fromkeys(_surprises(episode, task)):
            found.add("unexpected_reply", f"in {mode} mode, {surprise}")
        found.ok = True
        return f"graded, with reward {episode.reward:g}"
    return "failed"


def _count_accounts(lease: Lease) -> str:
    if missing := {"query_catalog", "execute_graphql"} - {tool.get("name") for tool in lease.tools()}:
        raise GraphJinError(f"the world offers no {' or '.join(sorted(missing))} tool")
    lease.call("query_catalog", {"id": "table:app:main.accounts"})
    return lease.call("execute_graphql", {"query": "query { accounts { count_id } }"}).text


def _explain_error(found: Diagnosis, server: Endpoint, mode: str, attempt: Attempt, error: GraphJinError) -> str:
    if attempt.scope.cancelled or error.kind is FailureKind.REQUEST_TIMEOUT:
        if attempt.began is None or mode == "hosted":  # a hosted episode does not tell waiting from working
            found.add("busy_pool", f"no world came free{' or finished' * (mode == 'hosted')} in {server.timeout:g} s")
        if attempt.began is not None:
            found.add("episode_timeout", f"the {mode} episode did not end in {server.timeout:g} s")
    elif error.status == 404 and attempt.began is None and error.code is None:  # an older server did not list its modes
        found.add(f"{mode}_off", f"{mode} mode is off")
        return "off"
    elif attempt.episode_id and (isinstance(error, EpisodeGone) or error.status == 404):
        found.add("replicas", f"{attempt.episode_id} was unknown just after it began, as behind a load balancer")
        _find_and_free(server, "/step" if mode == "step" else "/external/episodes", attempt.episode_id)
    else:
        found.add("busy_pool" if error.code == "no_world_available" else "episode_failed", error)
    return "failed"


def _find_and_free(server: Endpoint, route: str, episode_id: str) -> None:
    """Keep asking until the request reaches the replica that holds the world."""
    for _ in range(_REPLICA_PROBES):
        with contextlib.suppress(GraphJinError):
            server.call("DELETE", f"{route}/{episode_id}", dict)
            return


def _surprises(episode: Episode, task: Task) -> Iterator[str]:
    """Where a graded episode departs from what this client assumes."""
    if episode.task_id != task.task_id:
        yield f"the reply is about the task {episode.task_id}, not {task.task_id}"
    stated = lookup(episode.score, "vector.reward")
    if not isinstance(stated, (int, float)) or abs(stated - (episode.reward or 0)) > 1e-6:
        yield f"the reward is {episode.reward}, and score.vector.reward is {stated}"
    if not 0 <= (episode.reward or 0) <= 1:
        yield f"the reward {episode.reward} is not between 0 and 1"
    if bool(episode.score.get("pass")) != episode.passed:
        yield "pass and score.pass disagree"
    for turn in episode.turns:
        if turn.stage not in STEP_STAGES:
            yield f"the stage {turn.stage!r} is new to this client"
        if not turn.messages:
            yield f"a prompt of the {turn.stage} stage has no messages"


def _say_server(found: Diagnosis) -> None:
    health = found.health
    facts = {
        "version": lookup(health, "build.version") or "not given",
        "reward": f"{health.get('reward_version')}, profile {health.get('reward_profile')}",
        "pool": f"{pool_size(health)} worlds",
        "suite": f"{lookup(health, 'suite.version') or 'unnamed'}, {health.get('tasks')} tasks served",
        "split": f"{lookup(health, 'capabilities.split')}, {side(health)} side" if side(health) else "none",
    }
    _say_results({"server": found.url, **(facts if pool_size(health) else {}), **found.modes}, found.findings)
    say("\nThis server gives graded episodes." if found.ok else "\nNo mode gave a graded episode.")
    say_if_sandbox(health)


def _say_policy(found: PolicyDiagnosis) -> None:
    say("")
    _say_results({"policy": found.url, "model": found.model, **found.checks}, found.findings)
    say("\nThis endpoint can be a policy." if found.ok else "\nThis endpoint cannot be a policy as it is set up.")


def _say_results(facts: dict[str, str], findings: list[dict[str, str]]) -> None:
    for name, value in facts.items():
        say(f"{name:9} {value}")
    for finding in findings:
        say("\n{level}: {message}\n  remedy: {remedy}".format(**finding))
