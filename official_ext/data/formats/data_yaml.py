"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.data_yaml import DataYaml as DataYaml
from official_ext.data.readers.parsers.data_yaml import Entry as Entry
from official_ext.data.readers.parsers.data_yaml import SUFFIXES as SUFFIXES
from official_ext.data.readers.parsers.data_yaml import find as find
from official_ext.data.readers.parsers.data_yaml import list_entry as list_entry
from official_ext.data.readers.parsers.data_yaml import read as read
from official_ext.data.readers.parsers.data_yaml import resolve as resolve
