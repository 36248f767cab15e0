"""Everything that is private to the client. docs/reference/architecture.md follows an episode through it."""

__version__ = "0.4.0"
