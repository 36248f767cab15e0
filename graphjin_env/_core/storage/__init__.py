"""JSON Lines, safe writes and logs."""
