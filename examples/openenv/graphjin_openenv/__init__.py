"""GraphJin's external episodes for OpenEnv: tool calls, then an answer that the server grades."""

try:
    import openenv.core  # noqa: F401
except ImportError as error:
    raise ImportError("graphjin_openenv needs OpenEnv: pip install 'openenv>=0.10,<0.11'") from error

from .client import GraphJinEnv
from .models import GraphJinAction, GraphJinObservation, GraphJinState

__all__ = ["GraphJinAction", "GraphJinEnv", "GraphJinObservation", "GraphJinState"]
