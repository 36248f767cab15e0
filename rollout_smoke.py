#!/usr/bin/env python3
"""Run each task once and print its reward. The same as `graphjin-env rollout`."""

import sys

from graphjin_env.cli import main

if __name__ == "__main__":
    sys.exit(main(["rollout", *sys.argv[1:]]))
