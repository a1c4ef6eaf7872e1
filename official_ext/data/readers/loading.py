"""Examples of the shipped kinds from an image file and its labels, with the checks that the shipped readers make."""

import os
from collections.abc import Sequence

import numpy as np

from official_ext.common.files import PathLike
from official_ext.data import images
from official_ext.data.formats import class_names
from official_ext.data.formats.detection import boxes as box_checks
from official_ext.data.formats.masks import MaskDecoder, MaskOptions
from official_ext.data.source import BadFileError, Example


class ClassIndex:
    """Class names in index order."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self.by_name = class_names.indices(names)

    def of(self, name: str, file: PathLike) -> int:
        """A name's index. One that is not among the classes raises a BadFileError about `file`."""
        if (name := class_names.clean(name)) not in self.by_name:
            raise BadFileError(file, class_names.unknown(name, self.by_name))
        return self.by_name[name]


def class_example(image: PathLike, name: str, classes: ClassIndex) -> Example:
    label = classes.of(name, image)
    return {"image": images.read_image(image), "label": np.array(label, np.int64)}


def box_example(
    image: PathLike, boxes: Sequence[box_checks.Box], classes: ClassIndex, file: PathLike, in_fractions: bool = False
) -> Example:
    """Corners are pixels of the upright image, unless `in_fractions`. Errors name `file`, where the boxes are."""
    cleaned = [box_checks.Box(class_names.clean(box.name), box.corners, box.is_crowd, box.area) for box in boxes]
    truth = box_checks.Truth(os.fspath(file), cleaned, in_fractions)
    return box_checks.example(images.read_bytes(image), os.fspath(image), truth, classes.by_name)


def mask_example(
    image: PathLike, mask: PathLike, options: MaskOptions, names: Sequence[str] = (), classes: ClassIndex | None = None
) -> Example:
    """`options` are the reader's `task_options`. Mask values that index `names` are mapped to `classes`."""
    # The config's colours are in the order of the run's classes.
    decoder = MaskDecoder.by_name(options, names, classes.names if classes and not options.colors else None)
    return decoder.load(os.fspath(image), os.fspath(mask))
