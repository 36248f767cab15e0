"""Who gets which world, and what follows a fault. docs/reference/architecture.md follows an episode through it."""
