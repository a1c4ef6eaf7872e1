"""Trains an experiment; the same as `official-ext train`."""

import sys

from official_ext import cli

if __name__ == "__main__":
    cli.run(["train", *sys.argv[1:]])
