"""Addresses, HTTP and cancelling."""
