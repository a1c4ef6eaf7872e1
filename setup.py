"""Builds the package; its metadata is in setup.cfg."""

import setuptools

setuptools.setup()
