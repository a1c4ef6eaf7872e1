"""Writes small data sets, and reads them back whole."""

import collections
import dataclasses
import io

import numpy as np
from PIL import Image

from official_ext import kinds
from official_ext.data import migrations, readers
from official_ext.data.readers.parsers.raster_patches import RasterOptions
from official_ext.data.source import (
    BadFileError,
    Request,
    SplitLocation,
    collecting_notes,
)

JUNK = (".DS_Store", "._a.jpg", "__MACOSX/x/a.jpg", ".ipynb_checkpoints/a-checkpoint.png", "Thumbs.db")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def encode(picture, kind="PNG", orientation=None, **options):
    picture = picture if isinstance(picture, Image.Image) else Image.fromarray(picture)
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    stream = io.BytesIO()
    picture.save(stream, kind, **options)
    return stream.getvalue()


def flat(level=0, width=8, height=6, **options):
    """An encoded image of one grey level, by which a test knows it again."""
    return encode(np.full((height, width, 3), level, np.uint8), **options)


def junk(folder):
    for name in JUNK:
        write(folder / name, b"\0\5\26\7")


def at(path, **fields):
    return Request(str(path), **fields)


def rules_of_format(version):
    """Those that a stored run of that format is read by."""
    return migrations.upgrade({"classes": [], "format_version": version, "rules": None if version == 1 else {}})[
        "rules"
    ]


def of_format(version, path):
    return at(path, rules=rules_of_format(version))


def misread(source):
    """The old rules that the source was read by, and their details."""
    return {name: rule["detail"] for name, rule in source.rules.items() if "detail" in rule}


def configured(classes=None, **paths):
    return Request(splits={s: SplitLocation((str(p),)) for s, p in paths.items()}, classes=classes)


@dataclasses.dataclass
class Loaded:
    examples: list
    problems: list
    notes: collections.Counter

    def each(self, key):
        return [example[key].tolist() for example in self.examples]

    @property
    def levels(self):
        return [int(example["image"][0, 0, 0]) for example in self.examples]


def load(source, split="train"):
    examples, problems = [], [str(problem) for problem in source.problems.get(split, ())]
    with collecting_notes() as notes:
        for item in source.splits[split].items():
            try:
                examples.append(item.load())
            except BadFileError as error:
                problems.append(str(error))
    return Loaded(examples, problems, notes)


def write_records(path, rows, compression=""):
    """Each row maps a feature to bytes, or to a list of bytes, floats or integers."""
    import tensorflow as tf

    if not isinstance(path, str):
        path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            example = tf.train.Example()
            for key, values in row.items():
                values = [values] if isinstance(values, bytes) else list(values)
                kind = {bytes: "bytes_list", int: "int64_list"}.get(type(values[0]) if values else None, "float_list")
                getattr(example.features.feature[key], kind).value.extend(values)
            writer.write(example.SerializeToString())
    return path


def read_classes(request):
    return readers.read(request, (kinds.Class(),))


def read_masks(request, masks=None):
    return readers.read(request, (kinds.Mask(),), masks)


def read_rasters(request, options=None):
    return readers.read(request, (kinds.Mask(),), options or RasterOptions())


def read_boxes(request, annotation_file=""):
    return readers.read(request, (kinds.Boxes(),), readers.BoxOptions(annotation_file))
