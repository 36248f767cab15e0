"""What `doctor` and `debug` do."""
