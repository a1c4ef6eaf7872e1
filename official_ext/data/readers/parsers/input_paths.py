"""Where the config's `input_path` and `tfds_name` point, when there is no `--data`."""

import os

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers.parsers import tfrecord_files
from official_ext.data.source import SPLITS, Request, SplitLocation


def given(request: Request) -> dict[str, SplitLocation]:
    """The splits that the config places. Raises UserError if there are none."""
    splits = {split: request.splits[split] for split in SPLITS if split in request.splits}
    splits = {split: where for split, where in splits.items() if where.input_path or where.tfds_name}
    if not splits:
        raise UserError(
            "No data was given. Use --data=FOLDER or --data=demo, or set task.train_data.input_path or tfds_name."
        )
    return splits


def first_path(request: Request) -> str:
    """Empty where the config names only TFDS data sets."""
    return next((path for where in given(request).values() for path in where.input_path), "")


def _plain_places(where: SplitLocation) -> list[str]:
    paths = [os.path.abspath(os.path.expanduser(path)) for path in where.input_path if not files.is_remote(path)]
    plain = [
        path
        for path in paths
        if (os.path.isdir(path) and not any(map(tfrecord_files.is_record_file, folders.walk(path, None))))
        or (os.path.isfile(path) and folders.suffix(path) in (".json", ".txt", ".xml", ".csv", ".tsv"))
    ]
    return plain if len(plain) == len(where.input_path) else []


def plain(request: Request) -> dict[str, list[str]]:
    """Each split's paths, if all are local folders or label files with no TFRecords; otherwise empty."""
    places = {split: _plain_places(where) for split, where in given(request).items()}
    return places if all(places.values()) else {}
