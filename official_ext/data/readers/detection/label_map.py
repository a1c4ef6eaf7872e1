"""The Object Detection API's `label_map.pbtxt`: `item { id: 1 name: "cat" }` for each class."""

import re

from google.protobuf import descriptor_pb2, message_factory, text_format

from official_ext.common import files
from official_ext.common.errors import UserError
from official_ext.data.readers.parsers import class_names

MAX_BYTES = 16 << 20
_SCHEMA = """
    name: "label_map.proto"
    message_type { name: "Map" field { name: "item" number: 1 label: LABEL_REPEATED type_name: "Item" } }
    message_type {
        name: "Item"
        field { name: "name" number: 1 type: TYPE_STRING }
        field { name: "id" number: 2 type: TYPE_INT64 }
        field { name: "display_name" number: 3 type: TYPE_STRING }
    }
"""
_LabelMap = message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])["Map"]


def read_label_map(path: str) -> dict[int, str]:
    """Each id's name, in the order of the ids. Empty for a `.pbtxt` file of another kind."""
    # People pad ids with zeros, which protobuf would read as octal.
    text = re.sub(r"(\bid\s*:\s*)0+(?=\d)", r"\1", files.read_text(path, MAX_BYTES))
    if not re.search(r"\bitem\b", text):
        return {}
    try:
        items = text_format.Merge(text, _LabelMap(), allow_unknown_field=True).item
    except (text_format.ParseError, RecursionError) as error:
        raise UserError(f"{path}: not a valid label map ({str(error)[:200]}). Correct it.") from None
    names = {item.id: item.display_name or item.name for item in items if item.HasField("id")}
    if len(names) != len(items) or not all(names.values()):
        raise UserError(f"{path}: each item needs a name and an id of its own.")
    ids = sorted(names)
    return dict(zip(ids, class_names.checked(map(names.get, ids), path), strict=True))
