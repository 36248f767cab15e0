#!/usr/bin/env python3
"""Collect one group and print its rewards and advantages. The same as `graphjin-env grpo`."""

import sys

from graphjin_env.cli import main

if __name__ == "__main__":
    sys.exit(main(["grpo", *sys.argv[1:]]))
