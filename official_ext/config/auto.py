"""The keys that a run chooses from its data, and the limits of those choices."""

import dataclasses
from collections.abc import Collection
from typing import Any

from official_ext.config.fields import Config, setting
from official_ext.config.keys import lookup

KEYS = "task.auto.keys"
INPUT_SIZE, STEPS, VIEWS = "task.model.input_size", "trainer.train_steps", "task.feature_cache.views"
TILE_SIZE, TILE_OVERLAP = "task.tile_size", "task.tile_overlap"
THRESHOLD, USE_BEST_THRESHOLD = "task.threshold", "task.use_best_threshold"
MAX_DETECTIONS, CANDIDATES, MAX_BOXES = "task.nms.max_detections", "task.nms.candidates", "task.model.head.max_boxes"
ACROSS_CLASSES, OVERLAPPING_CLASSES = "task.nms.across_classes", "task.nms.overlapping_classes"
FROM_BOXES = (MAX_DETECTIONS, CANDIDATES, MAX_BOXES, ACROSS_CLASSES, OVERLAPPING_CLASSES)
LARGE_OBJECT_SIDE = "task.auto.large_object_side"
MOSAIC, REFINE_SIDES = "task.augmentation.mosaic", "task.model.head.refine_sides"
FOR_LARGE_OBJECTS = (MOSAIC, REFINE_SIDES)
FLIP_HORIZONTAL, FLIP_VERTICAL = "task.augmentation.flip_horizontal", "task.augmentation.flip_vertical"
SWAP_HORIZONTAL, SWAP_VERTICAL = "task.augmentation.swap_horizontal", "task.augmentation.swap_vertical"
QUARTER_TURNS, UPRIGHT_VIEWS = "task.augmentation.quarter_turns", "task.upright_views"
# These keep their values, unless that would change what a label means.
FLIPS = (FLIP_HORIZONTAL, SWAP_HORIZONTAL, SWAP_VERTICAL)
FLIPS_AND_TURNS = (*FLIPS, FLIP_VERTICAL, QUARTER_TURNS)
ORIENTATION = (*FLIPS_AND_TURNS, UPRIGHT_VIEWS)
SINCE_FORMAT_3 = (TILE_SIZE, *FROM_BOXES, *FOR_LARGE_OBJECTS, *ORIENTATION)

# The choices that each limit bears on.
_LIMITED = {
    **dict.fromkeys(("min_side", "max_side", "side_multiple", "object_side"), (INPUT_SIZE,)),
    "large_object_side": (*FOR_LARGE_OBJECTS, INPUT_SIZE),
    **dict.fromkeys(("megapixels", "max_views"), (INPUT_SIZE, VIEWS)),
    **dict.fromkeys(("epochs", "min_steps", "max_steps"), (STEPS,)),
}


@dataclasses.dataclass
class AutoConfig(Config):
    """What a new run chooses from its data. A side is the square root of the input's height times width."""

    keys: list[str] = setting([], "The keys to choose. Setting one of them takes it off this list.")
    min_side: int = setting(224, "The least side of the input.", minimum=1)
    max_side: int = setting(560, "The greatest side of the input.", minimum=1)
    side_multiple: int = setting(28, "The input's height and width are multiples of this.", minimum=1)
    object_side: float = setting(28.0, "The input pixels that three quarters of the objects should span.", minimum=1)
    large_object_side: float | None = setting(
        None,
        "The input shrinks until three quarters of the objects span at most this many pixels, down to half of"
        " `min_side`. Null treats large objects as any others.",
        minimum=1,
    )
    megapixels: float = setting(
        60.0, "The budget of a frozen backbone, over all cached views. It limits their number and size.", minimum=0
    )
    max_views: int = setting(4, "The most cached views of each image.", minimum=1)
    epochs: float = setting(10.0, "Passes over the data, within the next two limits.", minimum=1e-6)
    min_steps: int = setting(500, "The shortest run.", minimum=1)
    max_steps: int = setting(20000, "The longest run.", minimum=1)


def pending(config: Any) -> dict[str, Any]:
    """The keys that are still to be chosen, with the values that stand in for them."""
    block = lookup(config, "task.auto")
    values = {key: lookup(config, key) for key in block.keys} if isinstance(block, AutoConfig) else {}
    # Not every head, or block of augmentation, has these.
    optional = (MAX_BOXES, *FOR_LARGE_OBJECTS, *ORIENTATION)
    return {key: value for key, value in values.items() if value is not None or key not in optional}


def idle_limit(config: Any, name: str) -> str | None:
    """The warning for a key of `task.auto` whose choice is not being made."""
    keys = _LIMITED.get(name, ())
    is_idle = keys and not pending(config).keys() & set(keys)
    return f"task.auto.{name} has no effect while {keys[-1]} is not in {KEYS}." if is_idle else None


def keep_given(
    config: Any, assigned: Collection[str], postponed: dict[str, Any], before: dict[str, Any], is_recipe: bool = False
) -> None:
    """Takes the keys that a layer set off the list. `before` is `pending` as it was before the layer.

    `postponed` has the layer's values for the keys of a part, such as the head, which are set only after all layers.
    A whole config, as `official-ext config` prints it, has both the list and the stand-ins: those stay on it.
    A user who gives the input size gets whole images at that size, unless they ask for tiles too.
    """

    def is_given(key: str) -> bool:
        if key == STEPS and config.trainer.train_steps is None:
            return True
        if key == TILE_SIZE and (config.task.tile_size or (is_given(INPUT_SIZE) and not is_recipe)):
            return True
        is_changed = key in before and postponed.get(key, lookup(config, key)) != before[key]
        return (key in assigned or key in postponed) and (KEYS not in assigned or is_changed)

    if pending(config):
        config.task.auto.keys = [key for key in config.task.auto.keys if not is_given(key)]


def input_size_for_tiles(task: Any) -> list[int]:
    """The square nearest to a tile that the model takes."""
    return [max(1, round(task.tile_size / task.auto.side_multiple)) * task.auto.side_multiple] * 2


def fit_input_to_tiles(task: Any, given: Collection[str]) -> None:
    """So that tiles are not shrunk. An input size among the keys `given`, by the user or a stored run, is kept."""
    if not (task.tile_size and task.model.input_size):
        return
    if TILE_SIZE in given and INPUT_SIZE not in (*given, *task.auto.keys):
        task.auto.keys = [INPUT_SIZE, *task.auto.keys]
    if INPUT_SIZE in task.auto.keys:
        task.model.input_size = input_size_for_tiles(task)
