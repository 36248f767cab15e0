"""What Environment and StepEnvironment share."""

from __future__ import annotations

import time
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar

from ...errors import FailureKind, GraphJinError, InvalidRequest
from ..types.checks import require_seconds
from ..types.values import Task
from .address import Address
from .endpoint import DEFAULT_TIMEOUT, DEFAULT_URL, Endpoint
from .http import Transport

Self = TypeVar("Self", bound="BaseEnvironment")


class BaseEnvironment:
    """One server.

    `base_url` is its URL, or another environment object, whose address, headers and timeout are then shared.
    `timeout` is the seconds that a whole request may take, including its wait for a free world.
    `headers` go with every request, for a proxy in front of the server.
    """

    def __init__(
        self,
        base_url: str | BaseEnvironment = DEFAULT_URL,
        timeout: float = DEFAULT_TIMEOUT,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._endpoint: Endpoint = endpoint_for(base_url, timeout, headers)
        # The endpoint can outlive this object, so close its idle connections when we are dropped.
        if not isinstance(base_url, BaseEnvironment):
            weakref.finalize(self, self._endpoint.transport.close)

    @property
    def base_url(self) -> str:
        """The server's URL, without any credentials that it was given with."""
        return self._endpoint.url

    @property
    def timeout(self) -> float:
        return self._endpoint.timeout

    @timeout.setter
    def timeout(self, seconds: float) -> None:
        self._endpoint.timeout = require_seconds("timeout", seconds)

    def health(self) -> dict[str, Any]:
        """The server's /health, as sent."""
        return self._endpoint.health(self.timeout)

    def wait_until_ready(self, timeout: float = 60.0) -> dict[str, Any]:
        """Wait up to `timeout` seconds for a server that is still booting, and return its /health."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                return self._endpoint.health(max(deadline - time.monotonic(), 1.0))
            except GraphJinError as error:
                if error.kind in (FailureKind.REFUSED, FailureKind.BAD_REPLY) or time.monotonic() >= deadline:
                    raise
            time.sleep(0.1)

    def tasks(self) -> list[Task]:
        """The tasks on this server's side of the split."""
        return self._endpoint.tasks()

    def close(self) -> None:
        """Close idle connections. It is optional, and the object stays usable."""
        self._endpoint.transport.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_url!r}, timeout={self.timeout})"


def endpoint_for(
    server: str | BaseEnvironment, timeout: float = DEFAULT_TIMEOUT, headers: Mapping[str, str] | None = None
) -> Endpoint:
    """A new endpoint at a URL, or on an environment object's connections."""
    seconds = require_seconds("timeout", timeout)
    if not isinstance(server, BaseEnvironment):
        return Endpoint(Transport(Address(server, headers)), seconds)
    if headers:
        raise InvalidRequest("give headers with a URL: an environment object brings its own")
    return Endpoint(server._endpoint.transport, server.timeout if timeout is DEFAULT_TIMEOUT else seconds)


def own_endpoint(environment: BaseEnvironment) -> Endpoint:
    """The one that it sends through, which remembers its server's tasks and restarts."""
    return environment._endpoint
