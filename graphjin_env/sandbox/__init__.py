"""Stand-in servers, for machines without Docker. Their rewards are not GraphJin scores.

This package shares no parsing code with the client, so that a test can catch a mistake in either.
"""

from ._policy_server import PolicyServer
from ._server import Sandbox
from ._solver import Solver

__all__ = ["PolicyServer", "Sandbox", "Solver"]
