#!/usr/bin/env python3
"""Turn exported episodes into SFT records. The same as `graphjin-env sft`."""

import sys

from graphjin_env.cli import main

if __name__ == "__main__":
    sys.exit(main(["sft", *sys.argv[1:]]))
