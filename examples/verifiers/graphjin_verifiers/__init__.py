"""GraphJin's step episodes for verifiers, which finds its plugins in `__all__`: `vf-eval graphjin-verifiers`."""

try:
    import verifiers.v1  # noqa: F401
except ImportError as error:
    raise ImportError("graphjin_verifiers needs verifiers: pip install 'verifiers>=0.4,<0.5'") from error

from .env import GraphJinEnv
from .harness import GraphJinHarness
from .taskset import GraphJinTaskset

__all__ = ["GraphJinEnv", "GraphJinHarness", "GraphJinTaskset"]
