"""Playing one episode, in each drive mode."""
