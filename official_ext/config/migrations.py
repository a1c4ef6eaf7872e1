"""Brings a config that an earlier release saved up to the current format. The file itself is not changed."""

from collections.abc import Callable
from typing import Any

FORMAT_VERSION = 3

Document = dict[str, Any]


def block_at(document: Document, key: str) -> Document:
    """The block at a dotted key; a detached, empty one where the document has none."""
    block: Any = document
    for name in key.split("."):
        block = block.get(name) if isinstance(block, dict) else None
    return block if isinstance(block, dict) else {}


def _clip_norm_of_zero(document: Document) -> None:
    """In format 1, 0 left clipping to the optimizer, as null does. It now turns clipping off."""
    task = block_at(document, "task")
    if task.get("gradient_clip_norm") == 0:
        task["gradient_clip_norm"] = None


def _plain_holdout(document: Document) -> None:
    """Format 1 held out examples with no regard to their classes."""
    if "holdout_fraction" in (data := block_at(document, "task.data")):
        data.setdefault("holdout_stratify", False)


def _holdout_by_position(document: Document) -> None:
    """Format 2 held out examples by their positions, with no regard to copies."""
    if "holdout_fraction" in (data := block_at(document, "task.data")):
        data.setdefault("holdout_groups", False)


def _keys_of_other_backbones(document: Document) -> None:
    """In format 1 every backbone had a ResNet's keys. VGG16 ignored all three, and a Darknet `model_id`."""
    backbone = block_at(document, "task.model.backbone")
    name = str(backbone.get("type"))
    ignored = ["model_id", "width", "pretrained"] if name == "vgg16" else ["model_id"] * name.startswith("darknet")
    for key in ignored:
        backbone.pop(key, None)


def _nothing_to_choose(document: Document) -> None:
    """Format 1 chose no key from the data. Its experiments now list some, such as the tile size."""
    if "holdout_fraction" in block_at(document, "task.data"):
        document["task"].setdefault("auto", {}).setdefault("keys", [])


def _large_objects_as_others(document: Document) -> None:
    """Format 2 chose no smaller input for large objects."""
    if "min_side" in (limits := block_at(document, "task.auto")):
        limits.setdefault("large_object_side", None)


# By the version that they start from. Each changes a document in place, so that it means what it meant then.
_STEPS: dict[int, list[Callable[[Document], None]]] = {
    1: [_plain_holdout, _clip_norm_of_zero, _keys_of_other_backbones, _nothing_to_choose],
    2: [_large_objects_as_others, _holdout_by_position],
}


def upgrade(document: Document, version: int) -> None:
    for start in range(version, FORMAT_VERSION):
        for step in _STEPS[start]:
            step(document)
