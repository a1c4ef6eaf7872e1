"""The report's pictures: predictions beside the truth, and a training batch."""

import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import tf_keras
from PIL import Image

from official_ext.data import order
from official_ext.data.examples import spread
from official_ext.data.source import Example, is_photograph
from official_ext.reporting import samples
from official_ext.reporting.report import charts
from official_ext.serving import drawing
from official_ext.tasks import Task

# Pictures of each layout: their longer side in pixels, and how many are fixed, or worst.
_LAYOUTS = {"text": (160, 8), "masks": (256, 6), "boxes": (400, 4)}
_BATCH_SIDE, _MOST_IN_A_BATCH = 256, 12
_MOST_TAGS, _TOP_CLASSES, _MOST_VALUES = 6, 3, 8
_MIN_SCORE = 0.25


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


def _jpeg(picture: np.ndarray) -> str:
    buffer = io.BytesIO()
    Image.fromarray(picture).save(buffer, "JPEG", quality=85, subsampling=0)
    return charts.data_uri(buffer.getvalue(), "jpeg")


def _layout(labels: Example) -> str:
    if not drawing.can_draw(labels):
        return "text"
    return "masks" if "mask" in labels else "boxes" if {"boxes", "detection_boxes"} & labels.keys() else "text"


def _remarks(values: Example) -> list[tuple[int, str]]:
    """Class indices, the most prominent first, each with its share, count or probability."""
    if "mask" in values:
        counts = np.bincount(values["mask"][values["mask"] >= 0].ravel())
        shares = counts / max(counts.sum(), 1)
        present = [index for index in np.argsort(-counts, kind="stable") if counts[index]]
        return [(index, f"{shares[index]:.0%}" if shares[index] >= 0.01 else "<1%") for index in present]
    if "detection_boxes" in values or "boxes" in values:
        labels = values["classes"] if "boxes" in values else _detected(values)
        counts = np.bincount(labels.astype(int))
        return [(index, str(counts[index])) for index in np.argsort(-counts, kind="stable") if counts[index]]
    if "probs" in values:
        probs = values["probs"]
        return [(index, f"{probs[index]:.0%}") for index in np.argsort(-probs, kind="stable")[:_TOP_CLASSES]]
    return [(int(values["label"]), "")]


def _detected(values: Example) -> np.ndarray:
    count = int(values.get("num_detections", len(values["detection_scores"])))
    return values["detection_classes"][:count][values["detection_scores"][:count] >= _MIN_SCORE]


def _as_text(value: np.ndarray) -> str:
    if np.size(value) > _MOST_VALUES:
        return f"[{' × '.join(map(str, np.shape(value)))}]"
    return ", ".join(f"{each:.4g}" if isinstance(each, float) else str(each) for each in np.ravel(value).tolist())


class _Painter:
    def __init__(self, classes: Sequence[str]) -> None:
        self._classes, self._colors = classes, charts.colors(len(classes))

    def _tags(self, values: Example) -> list[tuple[str, str]]:
        if not drawing.can_draw(values):
            return [(f"{name}: {_as_text(value)}", "") for name, value in values.items() if name != "image"]
        tags = []
        for index, remark in _remarks(values):
            is_known = 0 <= index < len(self._classes)
            name, color = (self._classes[index], self._colors[index]) if is_known else (str(index), "")
            tags.append((f"{name} ({remark})" if remark else name, color))
        more = [(f"and {len(tags) - _MOST_TAGS} more", "")] if len(tags) > _MOST_TAGS else []
        return tags[:_MOST_TAGS] + more or [("nothing", "")]

    def panel(self, plain: np.ndarray, values: Example, as_map: bool = False) -> Panel:
        """`as_map` shows a mask in solid colours, with white where there is no label."""
        layout = _layout(values)
        if layout == "text":
            return Panel("", self._tags(values))
        if as_map and layout == "masks":
            mask = values["mask"].astype(np.int64)
            table = np.concatenate([drawing.palette(int(mask.max(initial=0)) + 1), np.full((1, 3), 255, np.uint8)])
            (picture,) = samples.thumbnails([table[np.maximum(mask, -1)]], max(plain.shape[:2]))
        else:
            picture = drawing.draw(plain, values, self._classes, _MIN_SCORE, legend=False)
        return Panel(_jpeg(picture), self._tags(values))

    def card(self, sample: samples.Sample, plain: np.ndarray) -> Card:
        example, prediction = sample.example, sample.prediction
        as_map = not is_photograph(example["image"])
        # Over grey, a mask keeps the colours of its legend.
        under = np.asarray(Image.fromarray(plain).convert("L").convert("RGB")) if "mask" in example else plain
        truth, guess = (self.panel(under, each, as_map) for each in (example, prediction))
        is_one_class = np.ndim(example.get("label", ())) == 0 and np.ndim(prediction.get("probs", 0)) == 1
        is_wrong = is_one_class and int(np.argmax(prediction["probs"])) != int(example["label"])
        return Card(sample.name, _jpeg(plain), truth, guess, is_wrong)


def predictions(task: Task, model: tf_keras.Model, worst: Sequence[int]) -> dict[str, Any]:
    """Cards for evenly spread validation examples, and for the first few of `worst`."""
    examples, painter = task.dataset["validation"], _Painter(task.info.classes)
    layout = _layout(examples[0])
    side, count = _LAYOUTS[layout]
    groups = {"fixed": spread(len(examples), count), "worst": list(worst[:count])}
    indices = sorted({*groups["fixed"], *groups["worst"]})
    found = samples.predict(task, model, indices)
    pictures = samples.thumbnails([sample.example["image"] for sample in found], side)
    cards = dict(zip(indices, map(painter.card, found, pictures), strict=True))
    chosen = {name: [cards[index] for index in group] for name, group in groups.items()}
    return {"layout": layout, "min_score": _MIN_SCORE, **chosen}


def first_batch(task: Task, total_steps: int) -> list[Panel]:
    """The start of the run's first batch, augmented exactly as it was."""
    examples, settings, painter = task.dataset["train"], task.task_config, _Painter(task.info.classes)
    batch, panels = [], []
    for place in range(min(settings.train_data.global_batch_size, _MOST_IN_A_BATCH)):
        example = examples[order.training_index(settings.seed, place, len(examples))]
        batch.append(task.augment(example, order.Draw.at(settings.seed, 0, place, total_steps, examples)))
    for example, plain in zip(batch, samples.thumbnails([each["image"] for each in batch], _BATCH_SIDE), strict=True):
        panel = painter.panel(plain, example)
        panels.append(Panel(panel.source, []) if panel.source else Panel(_jpeg(plain), panel.tags))
    return panels
