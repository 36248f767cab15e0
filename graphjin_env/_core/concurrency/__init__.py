"""Threads, the private event loop, cancelling and forking."""
