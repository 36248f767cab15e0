#!/usr/bin/env python3
"""Measure a checkpoint's pass rate. The same as `graphjin-env measure`."""

import sys

from graphjin_env.cli import main

if __name__ == "__main__":
    sys.exit(main(["measure", *sys.argv[1:]]))
