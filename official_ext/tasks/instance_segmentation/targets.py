"""Which masks one input teaches, and their labels. Workers import it, so it needs no TensorFlow."""

import zlib

import numpy as np

from official_ext.data.source import Example
from official_ext.kinds import InstanceMasks, Instances
from official_ext.kinds.instance_masks import windows_of
from official_ext.tasks.detection.assigners import NO_OBJECT

# Each side of a box moves by up to this share of its length, as a predicted one does. With exact boxes the branch
# would learn to fill them, and not to follow the pixels.
_JITTER = 0.1


def mask_targets(
    field: InstanceMasks, samples: int, side: int, objects: Instances, slot_objects: np.ndarray
) -> Example:
    """The labels for `samples` of the assigned slots. No object gets a second while another has none.

    Returns:
        mask_slots: [samples].
        mask_windows: [samples, 4], a box around each one's object, in fractions of the input.
        mask_truth: [samples, side, side], the object's mask there.
        mask_known: [samples], 0 for padding.
    """
    # Seeded by the objects, so that the labels stay a pure function of the example.
    rng, values = np.random.default_rng(zlib.crc32(objects["boxes"].tobytes())), objects[field.name]
    slots = np.flatnonzero(slot_objects != NO_OBJECT)
    slots = rng.permutation(slots[field.is_labelled(values)[slot_objects[slots]]])
    by_object = np.argsort(slot_objects[slots], kind="stable")
    owners, turns = slot_objects[slots[by_object]], np.empty(len(slots))
    turns[by_object] = np.arange(len(slots)) - np.searchsorted(owners, owners)
    slots = slots[np.lexsort((rng.random(len(objects))[slot_objects[slots]], turns))[:samples]]
    owners, count = slot_objects[slots], len(slots)
    boxes = objects["boxes"][owners]
    boxes = boxes + rng.triangular(-_JITTER, 0, _JITTER, (count, 4)) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    windows, truth = np.tile(np.array([0.0, 0, 1, 1]), (samples, 1)), np.zeros((samples, side, side), np.float32)
    windows[:count] = windows_of(boxes)
    for owner in np.unique(owners):
        rows = np.flatnonzero(owners == owner)
        truth[rows] = field.sample(values[owner], windows[rows], side)
    return {
        "mask_slots": np.pad(slots, (0, samples - count)).astype(np.int64),
        "mask_windows": windows.astype(np.float32),
        "mask_truth": truth,
        "mask_known": (np.arange(samples) < count).astype(np.float32),
    }
