"""Who gets which world, and what follows a fault. docs/architecture.md follows an episode through it."""
