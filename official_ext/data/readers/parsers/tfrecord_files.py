"""TFRecord files of `tf.train.Example`, local or remote. Reading a local record does not import TensorFlow."""

import dataclasses
import functools
import gzip
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, message_factory, text_format

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.source import BadFileError, Example, Item, Split, fail, grouped

MAX_RECORD_BYTES = 1 << 30
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
_RECORD_NAME = re.compile(r"\.(?:tfrecords?|tfrec|records?|tfr)(?:-\d+-of-\d+)?(?:\.gz)?$|-\d+-of-\d+(?:\.gz)?$", re.I)

_EXAMPLE_SCHEMA = """
    name: "example.proto"
    syntax: "proto3"
    message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
    message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
    message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
    message_type {
        name: "Feature"
        oneof_decl { name: "kind" }
        field { name: "bytes_list" number: 1 type_name: ".Bytes" oneof_index: 0 }
        field { name: "float_list" number: 2 type_name: ".Floats" oneof_index: 0 }
        field { name: "int64_list" number: 3 type_name: ".Integers" oneof_index: 0 }
    }
    message_type {
        name: "Features"
        field { name: "feature" number: 1 label: LABEL_REPEATED type_name: ".Features.FeatureEntry" }
        nested_type {
            name: "FeatureEntry"
            options { map_entry: true }
            field { name: "key" number: 1 type: TYPE_STRING }
            field { name: "value" number: 2 type_name: ".Feature" }
        }
    }
    message_type { name: "Example" field { name: "features" number: 1 type_name: ".Features" } }
"""


def message_class(schema: str, name: str) -> Any:
    """A protobuf message from a FileDescriptorProto in text format, which saves importing its library."""
    return message_factory.GetMessages([text_format.Parse(schema, descriptor_pb2.FileDescriptorProto())])[name]


_ExampleProto = message_class(_EXAMPLE_SCHEMA, "Example")


class Record:
    """One parsed record. Asking for a feature that it lacks raises a BadFileError."""

    def __init__(self, data: bytes, name: str) -> None:
        self.name = name
        try:
            self._features = _ExampleProto.FromString(data).features.feature
        except Exception:  # protobuf's DecodeError
            raise BadFileError(name, "not a tf.train.Example. Write the file again.") from None

    def __contains__(self, key: str) -> bool:
        return key in self._features

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._features))

    def kind(self, key: str) -> str | None:
        """`bytes_list`, `float_list`, `int64_list`, or None for a feature with no values."""
        if key not in self:
            raise BadFileError(self.name, f"has no feature '{key}', only: {', '.join(list(self)[:30])}.")
        kind = self._features[key].WhichOneof("kind")
        return kind if kind and getattr(self._features[key], kind).value else None

    def texts(self, key: str) -> list[bytes]:
        if self.kind(key) not in ("bytes_list", None):
            raise BadFileError(self.name, f"the feature '{key}' must hold bytes, not numbers.")
        return list(self._features[key].bytes_list.value)

    def numbers(self, key: str) -> np.ndarray:
        kind = self.kind(key) or "float_list"
        if kind == "bytes_list":
            raise BadFileError(self.name, f"the feature '{key}' must hold numbers, not bytes.")
        values = getattr(self._features[key], kind).value
        return np.array(values[:], np.float32 if kind == "float_list" else np.int64)

    def blob(self, key: str) -> bytes:
        values = self.texts(key)
        if len(values) != 1:
            raise BadFileError(self.name, f"the feature '{key}' must hold one value, not {len(values)}.")
        return values[0]


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return int((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(header: bytes) -> int | None:
    """The length in a record's header, or None if its checksum is wrong."""
    if len(header) != _HEADER.size:
        return None
    length, stored = _HEADER.unpack(header)
    return length if stored == _masked_crc(header[:8]) else None


def _damaged(name: str, cause: object = "cut short, damaged or not a TFRecord file") -> BadFileError:
    return BadFileError(name, f"cannot be read ({cause}). Copy or write the file again.")


def _checked_length(header: bytes, name: str) -> int:
    length = _length(header)
    if length is None:
        raise _damaged(name)
    if length > MAX_RECORD_BYTES:
        raise BadFileError(name, f"a record over the limit of {MAX_RECORD_BYTES:,} bytes. Make it smaller.")
    return length


def _read_record(file: Any, name: str) -> bytes:
    length = _checked_length(file.read(_HEADER.size), name)
    data = file.read(length)
    if len(data) != length or file.read(_FOOTER_BYTES) != _masked_crc(data).to_bytes(_FOOTER_BYTES, "little"):
        raise _damaged(name)
    return bytes(data)


def _read_at(path: str, offset: int, name: str) -> bytes:
    if not files.is_remote(path):
        try:
            with open(path, "rb") as file:
                file.seek(offset)
                return _read_record(file, name)
        except OSError as error:
            raise _damaged(name, error.strerror) from None
    import tensorflow as tf
    from tensorflow.python.lib.io import tf_record  # Unlike GFile, it fetches no more than the record.

    try:
        return tf_record.tf_record_random_reader(path).read(offset)[0]
    except (tf.errors.OpError, IndexError) as error:
        raise _damaged(name, getattr(error, "message", error)) from None


@dataclasses.dataclass(frozen=True)
class Shard:
    """The records `start` to `stop` of one file."""

    path: str
    start: int = 0
    stop: int | None = None

    def is_compressed(self) -> bool:
        import tensorflow as tf

        try:
            with tf.io.gfile.GFile(self.path, "rb") as file:
                header = file.read(_HEADER.size)
        except tf.errors.OpError as error:
            raise _damaged(self.path, error.message) from None
        return header.startswith(b"\x1f\x8b") and _length(header) is None

    def _plain(self, file: Any) -> Iterator[Callable[[], bytes]]:
        offset, number, size = 0, 0, file.size()
        while offset < size:
            name = f"{self.path}#{number}"
            file.seek(offset)
            end = offset + _HEADER.size + _checked_length(file.read(_HEADER.size), name) + _FOOTER_BYTES
            if end > size:
                raise _damaged(name)
            yield functools.partial(_read_at, self.path, offset, name)
            offset, number = end, number + 1

    def _compressed(self, file: Any) -> Iterator[Callable[[], bytes]]:
        with gzip.GzipFile(fileobj=file, mode="rb") as stream:
            while header := stream.read(_HEADER.size):
                data = stream.read(_checked_length(header, self.path))
                if len(stream.read(_FOOTER_BYTES)) != _FOOTER_BYTES:
                    raise _damaged(self.path)
                yield functools.partial(bytes, data)

    def readers(self) -> Iterator[tuple[str, Callable[[], bytes]]]:
        """Each record's name, and what gives its bytes. Damage gives one last reader, which raises."""
        import tensorflow as tf

        try:
            with tf.io.gfile.GFile(self.path, "rb") as file:
                for number, read in enumerate((self._compressed if self.is_compressed() else self._plain)(file)):
                    if number == self.stop:
                        break
                    if number >= self.start:
                        yield f"{self.path}#{number}", read
        except BadFileError as error:
            yield self.path, functools.partial(fail, error)
        except (OSError, EOFError, zlib.error, tf.errors.OpError) as error:
            yield self.path, functools.partial(fail, _damaged(self.path, error))


def _load(decode: Callable[[Record], Example], read: Callable[[], bytes], name: str) -> Example:
    return decode(Record(read(), name))


@dataclasses.dataclass(frozen=True)
class RecordSet:
    """The records of one split.

    Attributes:
        shards: Where they are.
        tfds: The `DatasetInfo`, if they are a TFDS data set's.
    """

    shards: Sequence[Shard]
    tfds: Any = None

    @classmethod
    def of(cls, paths: Sequence[str]) -> "RecordSet":
        return cls([Shard(path) for path in paths])

    @property
    def layout(self) -> str:
        return f"TFDS {self.tfds.full_name}" if self.tfds else "TFRecords"

    def parseable_records(self) -> Iterator[Record]:
        """The records that can be parsed. The others are reported when their items are loaded."""
        for shard in self.shards:
            for name, read in shard.readers():
                try:
                    yield Record(read(), name)
                except BadFileError:
                    continue

    def split(self, decode: Callable[[Record], Example], settings: Mapping[str, Any]) -> Split:
        def items() -> Iterator[Item]:
            for shard in self.shards:
                for name, read in shard.readers():
                    yield Item(name, functools.partial(_load, decode, read, name))

        if self.tfds:
            settings = {**settings, "records": [[shard.start, shard.stop] for shard in self.shards]}
        seekable = bool(self.tfds) or not any(shard.is_compressed() for shard in self.shards)
        return Split(items, [shard.path for shard in self.shards], settings, seekable)


RecordSets = Mapping[str, RecordSet]


def is_record_file(path: str) -> bool:
    return bool(_RECORD_NAME.search(path))


def _under(folder: str) -> list[str]:
    if not files.is_remote(folder):
        return list(filter(is_record_file, folders.walk(folder, None)))
    import tensorflow as tf

    found = []
    for name in sorted(name.strip("/") for name in tf.io.gfile.listdir(folder)):
        path = f"{folder.rstrip('/')}/{name}"
        if not folders.is_junk(name):
            found += [path] if is_record_file(name) else _under(path) if tf.io.gfile.isdir(path) else []
    return found


def expand(patterns: Sequence[str], key: str) -> list[str]:
    """The record files that files, folders and globs stand for. `key` names them in errors."""
    import tensorflow as tf

    found: list[str] = []
    for pattern in patterns:
        pattern = pattern if files.is_remote(pattern) else os.path.abspath(os.path.expanduser(pattern))
        try:
            # A name with brackets in it is a name before it is a glob.
            places = [pattern] if tf.io.gfile.exists(pattern) else sorted(tf.io.gfile.glob(pattern))
            places = [place for place in places if place == pattern or not folders.is_junk(os.path.basename(place))]
            matched = [path for place in places for path in (_under(place) if tf.io.gfile.isdir(place) else [place])]
        except tf.errors.OpError as error:
            raise UserError(f"{key}: {pattern} cannot be listed ({error.message}). Check the path.") from None
        if not matched:
            raise UserError(f"{key}: no TFRecord file matches {pattern}. Correct it, or give --data.")
        found += list(filter(is_record_file, matched)) or matched
    if not found:
        raise UserError(f"{key} is empty. Set it, or give --data.")
    return list(dict.fromkeys(found))


def find(location: str) -> dict[str, RecordSet] | None:
    """The record files at a local path, divided by their folders' names or else by their own."""
    if not os.path.isdir(location):
        return {"train": RecordSet.of([location])} if is_record_file(location) else None
    named = ((re.split(r"[-_. ]", os.path.basename(path)), path) for path in _under(location))
    groups = grouped((folders.first_split([*folders.above(path, location), *words]), path) for words, path in named)
    if None in groups and len(groups) > 1:
        raise UserError(f"{groups[None][0]}: its name gives no split. Move it into train/, val/ or test/.")
    sets = ((name or "train", RecordSet.of(paths)) for name, paths in groups.items())
    return folders.by_split(sets, location) or None
