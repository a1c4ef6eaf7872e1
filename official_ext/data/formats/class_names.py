"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.parsers.class_names import Color as Color
from official_ext.data.readers.parsers.class_names import MAX_CLASSES as MAX_CLASSES
from official_ext.data.readers.parsers.class_names import checked as checked
from official_ext.data.readers.parsers.class_names import clean as clean
from official_ext.data.readers.parsers.class_names import find_names as find_names
from official_ext.data.readers.parsers.class_names import indices as indices
from official_ext.data.readers.parsers.class_names import meaning_unlabelled as meaning_unlabelled
from official_ext.data.readers.parsers.class_names import names_file as names_file
from official_ext.data.readers.parsers.class_names import read_names as read_names
from official_ext.data.readers.parsers.class_names import relabel as relabel
from official_ext.data.readers.parsers.class_names import spelling_warnings as spelling_warnings
from official_ext.data.readers.parsers.class_names import table_by_name as table_by_name
from official_ext.data.readers.parsers.class_names import unknown as unknown
from official_ext.data.readers.parsers.class_names import unlabelled_or_class as unlabelled_or_class
from official_ext.data.readers.parsers.class_names import without_ignore as without_ignore
