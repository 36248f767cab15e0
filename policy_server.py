#!/usr/bin/env python3
"""Serve a fake policy that answers with one fixed program. The same as `graphjin-env policy-server`."""

import sys

from graphjin_env.cli import main

if __name__ == "__main__":
    sys.exit(main(["policy-server", *sys.argv[1:]]))
