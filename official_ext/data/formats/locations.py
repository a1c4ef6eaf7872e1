"""Where a request points: at `--data`, or at the config's `input_path` and `tfds_name`."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data.formats import folders, records, tfds
from official_ext.data.source import SPLITS, Request, SplitLocation

Found = TypeVar("Found")
RecordSets = Mapping[str, records.RecordSet]


def _plain_places(where: SplitLocation) -> list[str]:
    """The paths of an `input_path` that names local folders or label files, and no TFRecords."""
    paths = [os.path.abspath(os.path.expanduser(path)) for path in where.input_path if not files.is_remote(path)]
    plain = [
        path
        for path in paths
        if (os.path.isdir(path) and not any(map(records.is_record_file, folders.walk(path, None))))
        or (os.path.isfile(path) and folders.suffix(path) in (".json", ".txt"))
    ]
    return plain if len(plain) == len(where.input_path) else []


def _from_config(
    request: Request,
    from_places: Callable[[dict[str, list[str]]], Found],
    from_records: Callable[[RecordSets], Found],
) -> Found:
    given = {split: request.splits[split] for split in SPLITS if split in request.splits}
    given = {split: where for split, where in given.items() if where.input_path or where.tfds_name}
    if not given:
        raise UserError(
            "No data was given. Use --data=FOLDER or --data=demo, or set task.train_data.input_path or tfds_name."
        )
    places = {split: _plain_places(where) for split, where in given.items()}
    if all(places.values()):
        return from_places(places)
    sets = {}
    for split, where in given.items():
        if where.input_path:
            sets[split] = records.RecordSet.of(records.expand(where.input_path, f"task.{split}_data.input_path"))
        else:
            sets[split] = tfds.prepare(where, split)
    return from_records(sets)


def read(
    request: Request,
    job: str,
    layouts: Sequence[str],
    from_folder: Callable[[str], Found | None],
    from_places: Callable[[dict[str, list[str]]], Found],
    from_records: Callable[[RecordSets], Found],
) -> Found:
    """Calls whichever reader suits the request.

    Args:
        request: What to read; not DEMO.
        job: The job's name, for the message when nothing is found.
        layouts: What `from_folder` knows, for that message.
        from_folder: Reads a folder or file given as `--data`, or returns None.
        from_places: Reads the folders that the config gives for each split.
        from_records: Reads TFRecords, from either origin.
    """
    if not request.location:
        return _from_config(request, from_places, from_records)

    def find(place: str) -> Found | None:
        prepared = tfds.find(place)
        return from_records(prepared) if prepared else from_folder(place)

    root = folders.existing(request.location)
    found = folders.search(root, find) if os.path.isdir(root) else find(root)
    if found is not None:
        return found
    if sets := records.find(root):
        return from_records(sets)
    raise folders.no_layout(root, job, [*layouts, "TFRecord files, or a folder that TFDS prepared"])
