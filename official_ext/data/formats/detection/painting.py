"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.readers.detection.painting import BACKGROUND as BACKGROUND
from official_ext.data.readers.detection.painting import FOREGROUND as FOREGROUND
from official_ext.data.readers.detection.painting import Legend as Legend
from official_ext.data.readers.detection.painting import MAX_OUTLINE_PIXELS as MAX_OUTLINE_PIXELS
from official_ext.data.readers.detection.painting import classes_in as classes_in
from official_ext.data.readers.detection.painting import covered_share as covered_share
from official_ext.data.readers.detection.painting import example as example
from official_ext.data.readers.detection.painting import is_background as is_background
from official_ext.data.readers.detection.painting import legend as legend
from official_ext.data.readers.detection.painting import without_ignored as without_ignored
