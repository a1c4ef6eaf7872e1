"""Moved to data/readers. This file goes once nothing imports it."""

# ruff: noqa
from official_ext.data.folders import BLANKS as BLANKS
from official_ext.data.folders import Found as Found
from official_ext.data.folders import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from official_ext.data.folders import MAX_DEPTH as MAX_DEPTH
from official_ext.data.folders import MAX_LIST_BYTES as MAX_LIST_BYTES
from official_ext.data.folders import by_split as by_split
from official_ext.data.folders import child as child
from official_ext.data.folders import existing as existing
from official_ext.data.folders import files_in as files_in
from official_ext.data.folders import has_images as has_images
from official_ext.data.folders import inside as inside
from official_ext.data.folders import is_folder as is_folder
from official_ext.data.folders import is_litter as is_litter
from official_ext.data.folders import is_trainval as is_trainval
from official_ext.data.folders import key_of as key_of
from official_ext.data.folders import list_images as list_images
from official_ext.data.folders import listed_keys as listed_keys
from official_ext.data.folders import natural_key as natural_key
from official_ext.data.folders import no_layout as no_layout
from official_ext.data.folders import normal as normal
from official_ext.data.folders import outside_splits as outside_splits
from official_ext.data.folders import read_lines as read_lines
from official_ext.data.folders import split_folders as split_folders
from official_ext.data.folders import split_in as split_in
from official_ext.data.folders import split_lists as split_lists
from official_ext.data.folders import split_of as split_of
from official_ext.data.folders import stem as stem
from official_ext.data.folders import subfolders as subfolders
from official_ext.data.folders import suffix as suffix
from official_ext.data.folders import unwrapped as unwrapped
from official_ext.data.folders import walk as walk
from official_ext.data.folders import words as words
