"""Attempts, retries, the servers' health and the pool."""
