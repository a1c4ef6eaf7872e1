"""The audit's page: the first suspects with their labels beside the model's view, and the near-duplicates."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from PIL import Image

from official_ext.auditing.ranking import LIKELY, Duplicate, Ranked, closest_first
from official_ext.common import display
from official_ext.kinds.dispatch import Overlay
from official_ext.kinds.review import NOTHING
from official_ext.reporting import samples
from official_ext.reporting.report import gallery, pages
from official_ext.training.trained import Trained

_SIDES = {"text": 160, "masks": 320, "boxes": 512}
_DUPLICATE_SIDE = 200
_AT_ONCE = 8


class Page(NamedTuple):
    """`previews` are the first suspects with their labels, by name, for a notebook."""

    text: str
    previews: list[tuple[str, Image.Image]]


def _preview(card: gallery.Card) -> tuple[str, Image.Image]:
    content = base64.b64decode((card.truth.source or card.source).partition(",")[2])
    return card.name, Image.open(io.BytesIO(content))


def _cards(model: Trained, suspects: Sequence[Ranked], side: int) -> list[dict[str, Any]]:
    task = model.task
    assert task.dataset
    examples, painter, cards = task.dataset["validation"], gallery.Painter(task, min_score=0), []
    for start in range(0, len(suspects), _AT_ONCE):
        part = suspects[start : start + _AT_ONCE]
        indices = [each.index for each in part if each.suspicion.outputs is None]
        predicted = iter(samples.predict(task, model.model, examples, indices) if indices else ())
        found = [
            next(predicted)
            if (outputs := each.suspicion.outputs) is None
            else samples.Sample(each.name, examples[each.index], outputs)
            for each in part
        ]
        pictures = samples.thumbnails([sample.example["image"] for sample in found], side)
        for each, sample, picture in zip(part, found, pictures, strict=True):
            card = painter.card(sample, picture)
            cards.append({"suspect": each, "card": card, "frame": _frame(each.suspicion.region)})
    return cards


def _frame(region: Sequence[float] | None) -> dict[str, float] | None:
    if region is None:
        return None
    top, left, bottom, right = (100 * min(max(float(edge), 0), 1) for edge in region)
    return {"top": top, "left": left, "height": bottom - top, "width": right - left}


def _pairs(model: Trained, duplicates: Sequence[tuple[int, Duplicate]]) -> list[dict[str, Any]]:
    assert model.task.dataset
    examples, pairs = model.task.dataset["validation"], []
    for index, other in duplicates:
        images = examples[index]["image"], other.item.load()["image"]
        sources = [gallery.jpeg(samples.thumbnails([image], _DUPLICATE_SIDE)[0]) for image in images]
        pairs.append({"name": examples.summary.names[index], "other": other, "sources": sources})
    return pairs


def render(
    model: Trained,
    split: str,
    score: tuple[str, float | None],
    ranked: Sequence[Ranked],
    duplicates: Mapping[int, Duplicate] | None,
    top: int,
) -> Page:
    """`top` is the most suspects, and the most duplicates, that get pictures."""
    assert model.task.dataset
    layout = gallery.layout_of(Overlay.of_labels(model.task.dataset["validation"][0], model.task.label_kinds))
    doubted = [each for each in ranked if each.suspicion.reason != NOTHING]
    doubted.sort(key=lambda each: -each.suspicion.score)
    cards = _cards(model, doubted[:top], _SIDES[layout])
    text = pages.fill_template(
        "audit",
        model=model.describe(),
        split=split,
        score=score,
        count=len(ranked),
        likely=LIKELY,
        num_likely=sum(each.suspicion.score >= LIKELY for each in ranked),
        layout=layout,
        cards=cards,
        num_duplicates=None if duplicates is None else len(duplicates),
        pairs=_pairs(model, closest_first(duplicates or {})[:top]),
    )
    return Page(text, [_preview(each["card"]) for each in cards[: display.MOST_PICTURES]])
