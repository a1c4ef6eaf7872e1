"""What a data set says of its keypoints: their names, links, mirror pairs and sigmas. Read, and written back."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from official_ext.common import display, safe_yaml
from official_ext.common.errors import UserError
from official_ext.data.readers import writers
from official_ext.data.readers.parsers import class_names
from official_ext.data.readers.parsers.data_yaml import DataYaml
from official_ext.kinds import Annotation, Keypoints, keypoints

# Its key in `Source.rules`.
RULE = "keypoints"
MAX_KEYPOINTS = 1000

Pairs = Sequence[Sequence[str]]

# COCO's files leave out the sigmas that its evaluation has for a person.
_PERSON_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma
    for part, sigma in zip(
        ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"),
        (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089),
        strict=True,
    )
    for side in ("left", "right")
}


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """The keypoints of one class, or of a whole data set. `mirror_pairs` is None where the data has no table."""

    names: Sequence[str] = ()
    edges: Pairs = ()
    mirror_pairs: Pairs | None = None
    sigmas: Mapping[str, float] = dataclasses.field(default_factory=dict)

    def to_rule(self) -> dict[str, Any]:
        pairs = None if self.mirror_pairs is None else list(map(list, self.mirror_pairs))
        values = {"names": list(self.names), "edges": list(map(list, self.edges)), "mirror_pairs": pairs}
        description = f"Keypoints ({len(self.names)}): {display.some_names(self.names, 20)}"
        return {**values, "sigmas": dict(self.sigmas), "description": description}

    @classmethod
    def from_rule(cls, rule: Mapping[str, Any]) -> "Skeleton":
        return cls(**{name: value for name, value in rule.items() if name != "description"})


def named(names: Any, file: str) -> Skeleton:
    """From a file's list of names."""
    if not isinstance(names, list | tuple) or not all(isinstance(name, str | int | float) for name in names):
        raise UserError(f"{file}: the keypoints' names must be a list, such as [nose, tail], not {str(names)[:100]}.")
    if len(names) > MAX_KEYPOINTS:
        raise UserError(f"{file}: has more than the limit of {MAX_KEYPOINTS:,} keypoints. Remove some.")
    cleaned = tuple(map(class_names.clean, names))
    if not all(cleaned) or len(set(cleaned)) < len(cleaned):
        raise UserError(
            f"{file}: each keypoint needs a name of its own, but they are {display.some_names(cleaned, 30)}."
        )
    return Skeleton(cleaned)


def _edges(names: Sequence[str], written: Any, file: str) -> Pairs:
    """Pairs of names or of numbers. As in COCO, those count from 1, unless there is a 0."""
    if not (isinstance(written, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in written)):
        raise UserError(f"{file}: 'skeleton' must list pairs of keypoints, such as [[1, 2], [2, 3]].")
    first = int(not any(0 in pair for pair in written))
    known: dict[int | str, str] = dict([*enumerate(names, first), *zip(names, names, strict=True)])
    # Links only show in pictures, and tools keep those of a point that was deleted.
    ends = [[known.get(end) if isinstance(end, int | str) else None for end in pair] for pair in written]
    return [(one, other) for one, other in ends if one and other]


def _mirror_pairs(names: Sequence[str], table: Any, file: str) -> Pairs:
    indices = list(range(len(names)))
    is_order = isinstance(table, list) and all(type(each) is int for each in table) and sorted(table) == indices
    if not is_order or [table[each] for each in table] != indices:
        raise UserError(
            f"{file}: 'flip_idx' must give, for each of the {len(names)} keypoints, the index from 0 of its mirror"
            f" image, such as [0, 2, 1]. It is {str(table)[:200]}."
        )
    return [(names[one], names[other]) for one, other in enumerate(table) if one < other]


def with_tables(skeleton: Skeleton, written: Mapping[str, Any], file: str) -> Skeleton:
    """With the `skeleton`, `flip_idx` and `sigmas` of a data YAML or a COCO category, where it has them."""
    names, changes = skeleton.names, dict[str, Any]()
    if written.get("skeleton"):
        changes["edges"] = _edges(names, written["skeleton"], file)
    if written.get("flip_idx"):
        changes["mirror_pairs"] = _mirror_pairs(names, written["flip_idx"], file)
    if sigmas := written.get("sigmas") or written.get("kpt_oks_sigmas"):
        are_numbers = isinstance(sigmas, list) and all(type(each) in (int, float) and 0 < each <= 1 for each in sigmas)
        if not are_numbers or len(sigmas) != len(names):
            raise UserError(
                f"{file}: 'sigmas' must be {len(names)} numbers above 0 and up to 1, one for each keypoint."
            )
        changes["sigmas"] = dict(zip(names, sigmas, strict=True))
    return dataclasses.replace(skeleton, **changes)


def joined(skeletons: Iterable[Skeleton], data: DataYaml | None = None) -> Skeleton:
    """All the classes' and files' points, by name. The data YAML's tables hold for each."""
    parts = [with_tables(each, data.keypoints, data.file) if data else each for each in skeletons if each.names]
    names = tuple(dict.fromkeys(name for each in parts for name in each.names))
    edges = dict.fromkeys(tuple(pair) for each in parts for pair in each.edges)
    pairs = list({frozenset(pair): pair for each in parts for pair in each.mirror_pairs or ()}.values())
    covered = {name for each in parts if each.mirror_pairs is not None for name in each.names}
    is_whole = covered == set(names) and len(set(itertools.chain(*pairs))) == 2 * len(pairs)
    sigmas = {name: sigma for each in parts for name, sigma in each.sigmas.items()}
    sigmas = sigmas or (_PERSON_SIGMAS if set(names) == set(_PERSON_SIGMAS) else {})
    return Skeleton(names, list(edges), pairs if is_whole else None, sigmas)


class KeypointWriter(writers.LabelWriter):
    """The base of each format's writer of boxes with keypoints."""

    field_kinds = (Keypoints,)

    @property
    def keypoints(self) -> Keypoints:
        field = self.fields[0]
        assert isinstance(field, Keypoints)
        return field

    def poses(self, picture: writers.Picture, annotation: Annotation) -> Iterator[tuple[writers.PixelBox, np.ndarray]]:
        """Each box with [points, 3] x, y and COCO's visibility. An unsure point is marked as hidden."""
        for box, row in writers.pixel_objects(annotation, picture):
            assert annotation.instances is not None
            values = annotation.instances[self.keypoints.name][row].astype(np.float64)
            pixels = (values[:, 1::-1] * [picture.width, picture.height]).round(2)
            points = np.column_stack([pixels, 1 + (values[:, 2] > keypoints.HIDDEN)])
            yield box, np.where(np.isfinite(pixels).all(axis=1, keepdims=True), points, 0)

    def tables(self) -> dict[str, Any]:
        """What `with_tables` reads."""
        field = self.keypoints
        others = {one: other for pair in field.mirror_pairs for one, other in (pair, pair[::-1])}
        flips = {"flip_idx": [others.get(index, index) for index in range(len(field.names))]}
        return {
            "skeleton": [[one + 1, other + 1] for one, other in field.skeleton],
            "sigmas": np.broadcast_to(field.sigma, len(field.names)).tolist(),
            **(flips if field.can_mirror else {}),
        }

    def write_data_yaml(self, **places: Any) -> None:
        names = {label: list(self.keypoints.names) for label in range(len(self.classes))}
        super().write_data_yaml(**places, kpt_shape=[len(self.keypoints.names), 3], kpt_names=names, **self.tables())

    def earlier_classes(self) -> list[str]:
        """Classes with other keypoints are other classes."""
        with self.folder.reading_own(writers.DATA_YAML) as file:
            text = file.read()
        names = safe_yaml.parse(text, writers.DATA_YAML).get("kpt_names", {}).get(0) if text else None
        is_alike = names == list(self.keypoints.names)
        return [name if is_alike else f"{name} with other keypoints" for name in super().earlier_classes()]
