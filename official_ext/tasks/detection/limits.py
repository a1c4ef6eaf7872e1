"""A detector's settings that follow from its labels: how many boxes, which classes overlap, how large objects are."""

import collections
import math
from collections.abc import Iterator

import numpy as np

from official_ext.config import ExperimentConfig, auto
from official_ext.config.auto import ACROSS_CLASSES, CANDIDATES, MAX_BOXES, MAX_DETECTIONS, OVERLAPPING_CLASSES
from official_ext.data.source import Example
from official_ext.kinds import FieldKind
from official_ext.kinds.boxes import matching
from official_ext.kinds.dispatch import boxes_kind
from official_ext.tasks import Chosen, Task
from official_ext.tasks.base import auto_settings
from official_ext.tasks.boxes import suppression
from official_ext.tasks.detection.config import AnchorFreeHeadConfig

_USUAL = {
    MAX_DETECTIONS: suppression.SuppressionConfig.max_detections,
    CANDIDATES: suppression.SuppressionConfig.candidates,
    MAX_BOXES: AnchorFreeHeadConfig.max_boxes,
}
# New images may be fuller than any that was labelled.
_HEADROOM, _ROUNDED_TO = 1.5, 50
_CANDIDATES_A_ROW = 30
# Box voting holds a value for each pair of a row and a candidate.
_MOST_VOTES = 1 << 25
_IMAGES_IN_A_MOSAIC = 4
# Under the IoU at which a detection gives way, since detections lie less exactly than labels.
_LABELS_OVERLAP = 0.45
# This share of the rarer class's boxes may lie on the other's by mistake.
_MOST_SLIPS = 0.02
# The usual piece of a mosaic, as a share of the input's side. An object that is longer is large.
_PIECE = 0.5


def _telling_field(task: Task) -> FieldKind:
    return matching.telling_field(boxes_kind(task.label_kinds).fields)


def _objects(task: Task, split: str) -> Iterator[tuple[Example, tuple[int, int]]]:
    names = {"boxes", "classes", _telling_field(task).name}
    for example, size in auto_settings.with_sizes(task.dataset[split]) if split in task.dataset.splits else ():
        is_object = ~example["is_crowd"].astype(bool)
        yield {name: example[name][is_object] for name in names}, size


def _most_in_an_input(task: Task, boxes: np.ndarray, size: tuple[int, int]) -> int:
    if not task.tiler:
        return len(boxes)
    windows, edges = task.tiler.windows(size), boxes * [*size, *size]
    down, across = (
        (edges[:, axis + 2] > starts) & (edges[:, axis] < starts + windows.size[axis])
        for axis in (0, 1)
        for starts in [windows.starts(axis)[:, None]]
    )
    return int((down.astype(np.float32) @ across.T.astype(np.float32)).max())


def most_objects(task: Task, *splits: str) -> int:
    """In one image of those splits, or in one tile."""
    counts = (_most_in_an_input(task, each["boxes"], size) for split in splits for each, size in _objects(task, split))
    return max(counts, default=0)


def rows_for(objects: int) -> int:
    """The `max_detections` for inputs with that many objects."""
    return min(math.ceil(_HEADROOM * objects / _ROUNDED_TO) * _ROUNDED_TO, suppression.MOST_ROWS)


def _overlapping_classes(task: Task) -> tuple[int, list[list[int]]]:
    """How many classes the training split has, and the pairs of them whose boxes lie on each other."""
    boxes, overlaps = collections.Counter[int](), collections.Counter[tuple[int, int]]()
    field = _telling_field(task)
    for example, _ in _objects(task, "train"):
        boxes.update(example["classes"].tolist())
        pairs = example["classes"][matching.overlapping(example["boxes"], field, example[field.name], _LABELS_OVERLAP)]
        overlaps.update((min(one, other), max(one, other)) for one, other in pairs.tolist() if one != other)
    usual = [pair for pair, count in overlaps.items() if count > _MOST_SLIPS * min(boxes[pair[0]], boxes[pair[1]])]
    return len(boxes), sorted(map(list, usual))


def choose(task: Task, config: ExperimentConfig) -> dict[str, Chosen]:
    """Those of `auto.FROM_BOXES` that are still to be chosen. A limit is raised only where the usual one is too low."""
    wanted, chosen = auto.pending(config), dict[str, Chosen]()

    def at_least(key: str, value: int, reason: str) -> None:
        if key in wanted:
            chosen[key] = Chosen(value, reason) if value > max(wanted[key], _USUAL[key]) else Chosen(wanted[key], "")

    if wanted.keys() & {MAX_DETECTIONS, MAX_BOXES}:
        most = most_objects(task, "train", "validation")
        reason = f"{'a tile' if task.tiler else 'an image'} has up to {most} objects"
        at_least(MAX_DETECTIONS, rows_for(most), reason)
        at_least(MAX_BOXES, _IMAGES_IN_A_MOSAIC * most, f"{reason}, and a mosaic joins {_IMAGES_IN_A_MOSAIC}")
    rows = chosen[MAX_DETECTIONS].value if MAX_DETECTIONS in chosen else config.task.nms.max_detections
    at_least(CANDIDATES, max(min(_CANDIDATES_A_ROW * rows, _MOST_VOTES // rows), rows), f"for {rows} detections")
    if wanted.keys() & {ACROSS_CLASSES, OVERLAPPING_CLASSES}:
        classes, pairs = _overlapping_classes(task)
        is_across = len(pairs) < math.comb(classes, 2) if ACROSS_CLASSES in wanted else config.task.nms.across_classes
        reason = f"the training boxes of {'some' if pairs else 'different'} classes do not lie on each other"
        chosen[ACROSS_CLASSES] = Chosen(is_across, reason if is_across else "")
        reason = "the training boxes of these classes do lie on each other"
        chosen[OVERLAPPING_CLASSES] = Chosen(pairs, reason) if is_across and pairs else Chosen([], "")
    return {key: value for key, value in chosen.items() if key in wanted}


def for_large_objects(task: Task, config: ExperimentConfig, has_tiles: bool) -> dict[str, Chosen]:
    """Those of `auto.FOR_LARGE_OBJECTS` that are still to be chosen. They change only where most objects are large."""
    chosen = {key: Chosen(value, "") for key, value in auto.pending(config).items() if key in auto.FOR_LARGE_OBJECTS}
    if has_tiles or not (chosen and config.task.auto.large_object_side):
        return chosen
    lengths = []
    for example in task.survey.examples:
        boxes, shape = example["boxes"][~example["is_crowd"].astype(bool)], np.array(example["image"].shape[:2])
        lengths += ((boxes[:, 2:] - boxes[:, :2]) * shape / shape.max()).max(axis=1).tolist()
    if not lengths or np.median(lengths) <= _PIECE:
        return chosen
    reason = f"the median object is {np.median(lengths):.0%} as long as its image"
    # The stored features of a mosaic's piece show the whole object, while its box is cut.
    changed = {auto.MOSAIC: Chosen(0.0, f"{reason}, so a mosaic would cut it"), auto.REFINE_SIDES: Chosen(True, reason)}
    return {key: changed[key] for key in chosen}
