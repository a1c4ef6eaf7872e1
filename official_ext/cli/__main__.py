"""`python -m official_ext.cli`, for launchers."""

from official_ext import cli

cli.run()
