"""One thin module a framework. Each imports its framework, and nothing else in this package imports them."""
