"""The report's pictures: predictions beside the truth, a training batch, and the model's diagram."""

import contextlib
import dataclasses
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras
from PIL import Image

from official_ext.data.examples import Examples, spread
from official_ext.data.source import is_photograph
from official_ext.kinds import Canvas, dispatch
from official_ext.kinds.dispatch import Overlay
from official_ext.reporting import samples
from official_ext.reporting.report import charts
from official_ext.tasks.base import previews
from official_ext.tasks.base.interface import AnyTask

# Pictures of each layout: their longer side in pixels, and how many are fixed, or worst.
_LAYOUTS = {"text": (160, 8), "masks": (256, 6), "boxes": (400, 4)}
_BATCH_SIDE, _MOST_IN_A_BATCH = 256, 12
_MOST_TAGS, _MOST_VALUES = 6, 8


@dataclasses.dataclass(frozen=True)
class Panel:
    """Labels or a prediction: a picture, where they can be drawn, and (text, colour) tags."""

    source: str
    tags: list[tuple[str, str]]


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    source: str
    truth: Panel
    prediction: Panel
    is_wrong: bool


def jpeg(picture: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=85, subsampling=0)
    return charts.data_uri(buffer.getvalue(), "jpeg")


def layout_of(overlay: Overlay) -> str:
    return {"regions": "masks", "marks": "boxes"}.get(overlay.style or "", "text")


def _as_text(value: np.ndarray) -> str:
    if np.size(value) > _MOST_VALUES:
        return f"[{' × '.join(map(str, np.shape(value)))}]"
    return ", ".join(f"{each:.4g}" if isinstance(each, float) else str(each) for each in np.ravel(value).tolist())


class Painter:
    """Draws a task's labels and predictions, less those that score under `min_score`: by default, the task's."""

    def __init__(self, task: AnyTask, min_score: float | None = None) -> None:
        self._task, self._classes = task, task.info.classes
        self.min_score = samples.min_score_of(task) if min_score is None else min_score
        self._colors = charts.colors(len(self._classes))

    def _tags(self, overlay: Overlay, canvas: Canvas) -> list[tuple[str, str]]:
        tags = []
        for label, remark, _ in canvas.tags:
            is_known = 0 <= label < len(self._classes)
            name, color = (self._classes[label], self._colors[label]) if is_known else (str(label), "")
            tags.append((f"{name} ({remark})" if remark else name, color))
        more = [(f"and {len(tags) - _MOST_TAGS} more", "")] if len(tags) > _MOST_TAGS else []
        texts = [(f"{name}: {_as_text(value)}", "") for name, value in overlay.undrawn.items()]
        return tags[:_MOST_TAGS] + more + texts or ([("nothing", "")] if overlay.style else [])

    def panel(self, plain: np.ndarray, overlay: Overlay, as_map: bool = False) -> Panel:
        """`as_map` shows a mask in solid colours, with white where there is no label."""
        overlay.draw(canvas := Canvas(Image.fromarray(plain), self._classes, self.min_score, solid=as_map))
        return Panel(
            "" if layout_of(overlay) == "text" else jpeg(np.asarray(canvas.image)), self._tags(overlay, canvas)
        )

    def card(self, sample: samples.Sample, plain: np.ndarray) -> Card:
        task, as_map = self._task, not is_photograph(sample.example["image"])
        labels, prediction = sample.overlays(task)
        # Over grey, a mask keeps the colours of its legend.
        under = np.asarray(Image.fromarray(plain).convert("L").convert("RGB")) if labels.style == "regions" else plain
        truth, guess = (self.panel(under, each, as_map) for each in (labels, prediction))
        is_wrong = dispatch.is_wrong(sample.example, sample.prediction, task.label_kinds, task.output_kinds)
        return Card(sample.name, jpeg(plain), truth, guess, is_wrong)


def predictions(task: AnyTask, model: tf_keras.Model, examples: Examples, worst: Sequence[int]) -> dict[str, Any]:
    """Cards for evenly spread validation examples, and for the first few of `worst`."""
    painter = Painter(task)
    layout = layout_of(Overlay.of_labels(examples[0], task.label_kinds))
    side, count = _LAYOUTS[layout]
    groups = {"fixed": spread(len(examples), count), "worst": list(worst[:count])}
    indices = sorted({*groups["fixed"], *groups["worst"]})
    found = samples.predict(task, model, examples, indices)
    pictures = samples.thumbnails([sample.example["image"] for sample in found], side)
    cards = dict(zip(indices, map(painter.card, found, pictures), strict=True))
    chosen = {name: [cards[index] for index in group] for name, group in groups.items()}
    has_scores = any(kind.has_scores for kind in found[0].overlays(task)[1].kinds)
    return {"layout": layout, "has_scores": has_scores, "min_score": painter.min_score, **chosen}


def first_batch(task: AnyTask, total_steps: int) -> list[Panel]:
    """The start of the run's first batch, augmented exactly as it was."""
    batch, painter, panels = previews.first_batch(task, total_steps, _MOST_IN_A_BATCH), Painter(task), []
    for example, plain in zip(batch, samples.thumbnails([each["image"] for each in batch], _BATCH_SIDE), strict=True):
        panel = painter.panel(plain, Overlay.of_labels(example, task.label_kinds))
        panels.append(Panel(panel.source, []) if panel.source else Panel(jpeg(plain), panel.tags))
    return panels


_ANY_SIDE = 64
_MOST_GROUPS, _MOST_PARTS, _MOST_SHAPES = 5, 14, 4


@dataclasses.dataclass(frozen=True)
class Block:
    """`shapes` are those of its outputs, without the batch axis."""

    name: str
    kind: str
    parameters: int
    shapes: list[str]
    parts: list["Block"] = dataclasses.field(default_factory=list)


def _shapes(value: Any) -> list[str]:
    pairs = value.items() if isinstance(value, dict) else [("", value)]
    found = [
        f"{name}: " * (len(pairs) > 1) + (" × ".join(map(str, tensor.shape[1:])) or "1")
        for name, nest in pairs
        for tensor in tf.nest.flatten(nest)
        if tf.is_tensor(tensor) and tensor.shape.rank
    ]
    return found if len(found) <= _MOST_SHAPES else [*found[: _MOST_SHAPES - 1], f"and {len(found) - 3} more"]


def _size(layer: tf_keras.layers.Layer) -> int:
    return sum(weight.shape.num_elements() for weight in {id(each): each for each in layer.weights}.values())


@contextlib.contextmanager
def _recording(model: tf_keras.Model) -> Iterator[list[Block]]:
    """Yields a list that gains the model's children as they are called. Only these objects change, and briefly."""
    open_lists: list[list[Block]] = [[]]
    seen: set[int] = set()

    def watched(layer: tf_keras.layers.Layer) -> Any:
        call = layer.call

        def record(*arguments: Any, **keywords: Any) -> Any:
            open_lists.append([])
            try:
                outputs = call(*arguments, **keywords)
            finally:
                parts = open_lists.pop()
            if id(layer) not in seen:
                seen.add(id(layer))
                open_lists[-1].append(Block(layer.name, type(layer).__name__, _size(layer), _shapes(outputs), parts))
            return outputs

        return record

    layers = [each for each in model.submodules if isinstance(each, tf_keras.layers.Layer) and "call" not in vars(each)]
    for layer in layers:
        vars(layer)["call"] = watched(layer)
    try:
        yield open_lists[0]
    finally:
        for layer in layers:
            del vars(layer)["call"]


def _merged(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    name, size = f"{blocks[0].name} … {blocks[-1].name}", sum(block.parameters for block in blocks)
    return Block(name, f"{len(blocks)} blocks", size, blocks[-1].shapes)


def _condensed(blocks: Sequence[Block]) -> list[Block]:
    """Leaves out what has no weights and keeps the shape; of too many, joins neighbours, those of one shape first."""
    kept = [
        block
        for block, before in zip(blocks, [None, *blocks], strict=False)
        if block.parameters or (before and block.shapes != before.shapes)
    ]
    if len(kept) > _MOST_PARTS:
        kept = [_merged(list(run)) for _, run in itertools.groupby(kept, lambda block: block.shapes)]
    if len(kept) > _MOST_PARTS:
        length = -(-len(kept) // _MOST_PARTS)
        return [
            dataclasses.replace(_merged(kept[start : start + length]), kind="several blocks")
            for start in range(0, len(kept), length)
        ]
    return kept


def model_diagram(task: AnyTask, model: tf_keras.Model) -> dict[str, Any]:
    """Runs the model once, on a blank image."""
    features = task.blank_features(model, _ANY_SIDE)
    with samples.on_first_replica(model), _recording(model) as called:
        outputs = model(features, training=False)
    groups = [block for block in called if block.parameters or block.parts]
    if not 1 <= len(groups) <= _MOST_GROUPS:
        groups = [Block(model.name, type(model).__name__, _size(model), _shapes(outputs), called)]
    return {
        "kind": type(model).__name__,
        "parameters": _size(model),
        "inputs": _shapes(features),
        "outputs": _shapes(outputs),
        "groups": [dataclasses.replace(group, parts=_condensed(group.parts)) for group in groups],
    }
