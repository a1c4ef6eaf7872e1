"""Reviews of the class, or classes, of a whole image."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from official_ext.kinds.classes import linear_probe
from official_ext.kinds.review import NOTHING, AuditedSplit, Review, Suspicion, discount, reliability

# The model's share of the opinion. On its training split it says something only where it still disagrees.
_SHARES_IF_UNSEEN, _SHARE_IF_TRAINED = (0.2, 0.5, 0.8, 1.0), 0.1
# With fewer images of a class, the others cannot vouch for one.
_FEWEST_OF_A_CLASS = 3


@dataclasses.dataclass(frozen=True, slots=True)
class ClassReview(Review):
    """`labels` holds the one true class."""

    labels: np.ndarray
    probs: np.ndarray

    def cells(self, classes: Sequence[str], threshold: float | None) -> dict[str, Any]:
        label, predicted = int(self.labels[0]), int(self.probs.argmax())
        names = {"label": classes[label], "predicted": classes[predicted], "correct": int(label == predicted)}
        return {**names, "score": self.probs[predicted], "label_score": self.probs[label]}


@dataclasses.dataclass(frozen=True, slots=True)
class MultiLabelReview(Review):
    """`labels` and `found` are indices of classes."""

    labels: np.ndarray
    probs: np.ndarray
    found: np.ndarray

    def cells(self, classes: Sequence[str], threshold: float | None) -> dict[str, Any]:
        missed, false = np.setdiff1d(self.labels, self.found), np.setdiff1d(self.found, self.labels)
        sets = {"labels": self.labels, "predicted": self.found, "missed": missed, "false": false}
        names = {column: "|".join(classes[label] for label in labels) for column, labels in sets.items()}
        return {**names, "correct": int(not (len(missed) or len(false)))}


def _opinions(
    reviews: Sequence[ClassReview] | Sequence[MultiLabelReview], split: AuditedSplit, is_exclusive: bool
) -> Iterator[np.ndarray]:
    """Each image's probabilities, from the model and from the other images' labels."""
    count = len(reviews[0].probs)
    sizes = np.bincount(np.concatenate([each.labels for each in reviews]), minlength=count)
    if split.embeddings is None or sizes.max() < _FEWEST_OF_A_CLASS:
        yield from (each.probs for each in reviews)
        return

    def targets(rows: np.ndarray) -> np.ndarray:
        table = np.zeros((len(rows), count))
        for place, row in enumerate(rows.tolist()):
            table[place, reviews[row].labels] = 1
        return table

    # Unweighted, the head would doubt every image of a rare class.
    weights = np.array([sizes[each.labels[0]] ** -0.5 if is_exclusive else 1.0 for each in reviews])
    others = linear_probe.probabilities(split.embeddings, targets, weights, is_exclusive)
    is_rare = sizes < _FEWEST_OF_A_CLASS

    def mixed(rows: np.ndarray, share: float) -> np.ndarray:
        own = np.stack([reviews[row].probs for row in rows])
        alone = (targets(rows) * is_rare).any(axis=1, keepdims=True) if is_exclusive else is_rare
        return np.where(alone, own, share * own + (1 - share) * others(rows))

    sample = linear_probe.sample(len(reviews), targets)
    options = (_SHARE_IF_TRAINED,) if split.is_training else _SHARES_IF_UNSEEN
    share = max(options, key=lambda each: linear_probe.likelihood(mixed(sample, each), targets(sample), is_exclusive))
    for rows in linear_probe.blocks(len(reviews)):
        yield from mixed(rows, share).astype(np.float32)


def of_one_class(reviews: Sequence[ClassReview], split: AuditedSplit) -> Iterator[Suspicion]:
    """The score is over one half where another class leads the label: by more, the more the model is believed."""
    opinions, labels = list(_opinions(reviews, split, True)), np.array([each.labels[0] for each in reviews])
    pairs = zip(labels, opinions, strict=True)
    rivals = np.array([np.where(np.arange(len(probs)) == label, -1, probs).argmax() for label, probs in pairs])
    own, other = (np.array([probs[at] for probs, at in zip(opinions, each, strict=True)]) for each in (labels, rivals))
    # Of the two alone, so that a label is no more excused when the model wavers between two other classes.
    leads = (other - own) / np.maximum(other + own, 1e-9)
    # Against the usual lead, so that a timid model is read as a bold one is.
    firmness = np.tanh(np.abs(leads) / max(np.median(np.abs(leads)), 1e-9))
    believed = reliability(labels, np.where(leads > 0, rivals, labels), firmness)
    scores = (1 + np.where(leads > 0, firmness * believed, leads)) / 2
    for label, rival, probs, score in zip(labels, rivals, opinions, scores.tolist(), strict=True):
        named, seen = (f"{split.classes[each]} ({probs[each]:.0%})" for each in (label, rival))
        reason = f"wrong class: labelled {named}, but it looks like {seen}" if probs[rival] > probs[label] else NOTHING
        yield Suspicion(score, reason, outputs={"probs": probs})


def of_several(reviews: Sequence[MultiLabelReview], split: AuditedSplit) -> Iterator[Suspicion]:
    """The score is the largest gap between a label and its probability. Past one half, it counts as it is believed."""
    opinions = np.stack(list(_opinions(reviews, split, False)))
    table = np.array([np.isin(np.arange(opinions.shape[1]), each.labels) for each in reviews])
    all_gaps = np.abs(table - opinions)
    for has, probs, gaps in zip(table.T, opinions.T, all_gaps.T, strict=True):
        # Nearly every image lacks a class, so only the images that have it, or seem to, show what is usual for it.
        usual = np.mean(gaps[has | (probs > 0.5)] > 0.5) if (gaps > 0.5).any() else 0
        gaps[gaps > 0.5] = 0.5 + (gaps[gaps > 0.5] - 0.5) * discount(usual)
    for has, probs, gaps in zip(table, opinions, all_gaps, strict=True):
        reasons = [
            f"{'wrong class: labelled' if has[label] else 'missing class:'} {split.classes[label]} ({probs[label]:.0%})"
            for label in np.argsort(-gaps, kind="stable")[:3]
            if gaps[label] > 0.5
        ]
        outputs = {"probs": probs, "labels": (probs > 0.5).astype(np.int32)}
        yield Suspicion(float(gaps.max()), "; ".join(reasons) or NOTHING, outputs=outputs)
