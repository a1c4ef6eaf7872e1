"""Finds folders of images and masks, and pairs their files by name."""

import collections
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers.parsers import data_yaml, image_lookup, missing_labels
from official_ext.data.source import Problem, Request, grouped

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "img_dir", "photos")
MASK_FOLDERS: tuple[str, ...] = ("masks", "mask", "labels", "label", "annotations", "ann_dir", "gt")
MASK_FOLDERS += ("groundtruth", "ground_truth", "segmentations", "segmentation", "segmentationclass")

_MASK_WORDS = "masks?|labels?|labelids|labelhand|gt|seg|segmentation|annotation|anno|target|l|m|p"
_MASK_AFFIX = re.compile(rf"[-_. ](?:{_MASK_WORDS})$|(?:^|(?<=/))(?:mask|label|gt|seg)[-_]")
_IMAGE_AFFIX = re.compile(r"[-_.](?:image|img|sat|rgb|volume|s2hand|s1hand)$|(?:^|(?<=/))(?:image|img)[-_]")
_BESIDE = re.compile(r"[-_.](?:masks?|labels?|gt|seg|segmentation)$", re.IGNORECASE)
_NO_MASK_FIX = f"Add the mask or remove the image, or set {missing_labels.KEY} to skip or background."


class NoMask(Problem):
    """An image that has no mask."""


@dataclasses.dataclass
class Pairs:
    """Images with their masks. `blank` are those that have none, and are all background."""

    pairs: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    unused_masks: list[str] = dataclasses.field(default_factory=list)
    blank: list[str] = dataclasses.field(default_factory=list)

    @property
    def files(self) -> list[str]:
        return [path for pair in self.pairs for path in pair] + self.blank

    def extend(self, other: "Pairs") -> None:
        self.pairs += other.pairs
        self.problems += other.problems
        self.unused_masks += other.unused_masks


@dataclasses.dataclass
class Paired:
    """A data set of pairs."""

    layout: str
    root: str
    splits: dict[str, Pairs]
    warnings: list[str] = dataclasses.field(default_factory=list)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        test = self.splits.get("test")
        if test and not test.pairs and not test.unused_masks and len(self.splits) > 1:
            del self.splits["test"]
            self.left_out |= {problem.file: "test images with no masks" for problem in test.problems}
            self.warnings.append("The test split has no masks, so it is left out.")
        for split, found in self.splits.items():
            if found.unused_masks:
                count, first = len(found.unused_masks), found.unused_masks[0]
                self.warnings.append(f"{count} masks of the {split} split have no image, such as {first}.")
                self.left_out |= dict.fromkeys(found.unused_masks, "masks with no image")

    def apply_missing_labels(self, request: Request, tool_omits_blank: bool = False) -> None:
        """Applies `task.data.missing_labels`. CVAT writes no mask for an image with no shape: a few are usual."""
        for found in self.splits.values():
            missing = [problem.file for problem in found.problems if isinstance(problem, NoMask)]
            # Beside a mask with no image, the cause may be a mistyped name.
            is_usual = tool_omits_blank and not found.unused_masks
            if not missing or not (
                request.missing_labels or (is_usual and not request.follows("missing_masks_refused"))
            ):
                continue
            left_out, problems = missing_labels.apply(request, missing, len(missing) + len(found.pairs), "no mask")
            found.problems = [problem for problem in found.problems if not isinstance(problem, NoMask)] + problems
            found.blank = [path for path in missing if path not in left_out]
            self.left_out |= left_out

    @property
    def masks(self) -> list[str]:
        return [mask for found in self.splits.values() for _, mask in found.pairs]

    @property
    def has_masks(self) -> bool:
        return any(found.pairs or found.unused_masks for found in self.splits.values())

    @property
    def problems(self) -> dict[str, list[Problem]]:
        return {split: found.problems for split, found in self.splits.items() if found.problems}


def match(images: Iterable[tuple[str, str]], masks: Iterable[tuple[str, str]], where: str) -> Pairs:
    """Pairs (key, path) with (key, path): by the same key, or else without case and words such as `_mask`."""
    images, masks = list(images), list(masks)
    image_keys = {key for key, _ in images}
    exact, loose, uploaded = (collections.defaultdict[str, list[str]](list) for _ in range(3))
    for key, path in masks:
        if key in image_keys:
            exact[key].append(path)
        else:
            loose[_MASK_AFFIX.sub("", key.lower(), count=1)].append(path)
            uploaded[re.sub(f"(?:^|(?<=/)){image_lookup.UPLOAD_PREFIX}", "", key.lower(), count=1)].append(path)
    result = Pairs()
    owners: dict[str, str] = {}
    for key, path in images:
        found = (
            exact.get(key)
            or loose.get(key.lower())
            or loose.get(key.lower() + folders.suffix(path))
            or loose.get(_IMAGE_AFFIX.sub("", key.lower(), count=1))
            # Label Studio adds a prefix to the name of an upload, and replaces its blanks.
            or uploaded.get(key.lower().replace(" ", "_"))
        )
        if not found:
            result.problems.append(NoMask(path, f"has no mask of the same name in {where}. {_NO_MASK_FIX}"))
            continue
        if len(found) > 1:
            message = f"has several masks: {', '.join(found)}. Keep one."
        elif found[0] in owners:
            message = f"shares the mask {found[0]} with {owners[found[0]]}. Rename or remove one of them."
        else:
            owners[found[0]] = path
            result.pairs.append((path, found[0]))
            continue
        result.problems.append(Problem(path, message))
    result.unused_masks = [path for _, path in masks if path not in owners]
    return result


def keyed(folder: str) -> list[tuple[str, str]]:
    return [(folders.key_of(path, folder), path) for path in folders.list_images(folder)]


def pair_folders(images: str, masks: str | None) -> Pairs:
    return match(keyed(images), keyed(masks) if masks else [], masks or "a masks folder")


def named_folder(folder: str, names: Sequence[str]) -> str | None:
    inside = {name.lower().replace(" ", "_"): path for name, path in folders.subfolders(folder).items()}
    present = [inside[name] for name in names if name in inside]
    return next(filter(folders.has_images, present), None)


def pair_directly(folder: str) -> Pairs | None:
    """The pairs of a folder that holds `images/` and `masks/`, or `a.jpg` beside `a_mask.png`."""
    if images := named_folder(folder, IMAGE_FOLDERS):
        masks = named_folder(folder, MASK_FOLDERS)
        return pair_folders(images, masks) if masks else None
    direct = folders.files_in(folder, folders.IMAGE_SUFFIXES)
    names = [(folders.key_of(path, folder), path) for path in direct]
    beside = [item for item in names if _BESIDE.search(item[0])]
    return match((item for item in names if not _BESIDE.search(item[0])), beside, folder) if beside else None


def _is_divided(folder: str) -> bool:
    return any(map(folders.split_of, folders.subfolders(named_folder(folder, IMAGE_FOLDERS) or folder)))


def pair_inside(folder: str) -> Pairs | None:
    """As `pair_directly`, or else the pairs of its folders together: one for each patient, say, or each region."""
    if found := pair_directly(folder):
        return found
    inside = [path for name, path in folders.subfolders(folder).items() if not folders.split_of(name)]
    groups = [found for path in inside if (found := pair_directly(path)) and not _is_divided(path)]
    if sum(bool(group.pairs or group.problems) for group in groups) < 2:
        return None
    for group in groups[1:]:
        groups[0].extend(group)
    return groups[0]


def select(everything: Pairs, lists: Mapping[str, str], images: str) -> dict[str, Pairs]:
    """Divides pairs among the splits by text files that name the images."""
    by_key: dict[str, tuple[str, str] | Problem] = {}
    by_key.update((folders.key_of(problem.file, images), problem) for problem in everything.problems)
    by_key.update((folders.key_of(pair[0], images), pair) for pair in everything.pairs)
    splits = {}
    for split, path in lists.items():
        keys, problems = folders.listed_keys(path, by_key)
        chosen = [by_key[key] for key in keys]
        problems += [item for item in chosen if isinstance(item, Problem)]
        splits[split] = Pairs([item for item in chosen if isinstance(item, tuple)], problems)
    listed = {pair for found in splits.values() for pair in found.pairs}
    rest = [pair for pair in everything.pairs if pair not in listed]
    # fastai lists only the images to validate on.
    return {"train": Pairs(rest), **splits} if rest and "train" not in splits else splits


def _prefixed(root: str) -> dict[str, Pairs]:
    """`train_images/` or `train/` beside `train_masks/`."""
    kinds: dict[str, list[tuple[str, str]]] = {"images": [], "masks": []}
    for name, path in folders.subfolders(root).items():
        words = re.split(r"[-_ ]", re.sub(r"[-_]?annot$", "_annotations", name.lower()))
        rest = "_".join(word for word in words if word not in IMAGE_FOLDERS + MASK_FOLDERS)
        kinds["masks" if set(words) & set(MASK_FOLDERS) else "images"].append((rest, path))
    images, masks = (folders.by_split(named, root) for named in kinds.values())
    return {split: pair_folders(path, masks.get(split)) for split, path in images.items()} if masks else {}


def of_folders(root: str, images: str, masks: str) -> Paired:
    """The pairs of two folders, divided by their own split folders or by the lists in `root`."""
    if divided := folders.split_folders(images):
        mask_folders = folders.split_folders(masks)
        splits = {
            s: pair_folders(path, mask_folders.get(s, None if mask_folders else masks)) for s, path in divided.items()
        }
        if not mask_folders:
            for found in splits.values():
                found.unused_masks.clear()
        return Paired("images/<split> and masks/<split>", root, splits, folders.outside_splits(images))
    everything = pair_folders(images, masks)
    if lists := folders.split_lists(root):
        return Paired("images and masks, with split lists", root, select(everything, lists, images))
    return Paired("images and masks", root, {"train": everything})


def in_split_folders(root: str, pair: Callable[[str], Pairs | None]) -> Paired | None:
    """The pairs that `pair` finds in each split's folder, if it finds any."""
    divided = folders.split_folders(root)
    inside = {split: pair(path) for split, path in divided.items()}
    if not any(inside.values()):
        return None
    splits = {split: found or pair_folders(divided[split], None) for split, found in inside.items()}
    return Paired("<split>/images and <split>/masks", root, splits, folders.outside_splits(root))


def find(root: str) -> Paired | None:
    """The pairs under a folder, in any of the usual arrangements."""
    images, masks = named_folder(root, IMAGE_FOLDERS), named_folder(root, MASK_FOLDERS)
    if images and masks:
        return of_folders(root, images, masks)
    if found := in_split_folders(root, pair_inside):
        return found
    if splits := _prefixed(root):
        return Paired("<split>_images and <split>_masks", root, splits)
    beside = pair_inside(root)
    return Paired("images beside their masks", root, {"train": beside}) if beside else None


def find_default(root: str) -> Paired | None:
    """CVAT's CamVid export of a task that is in no split."""
    images, masks = folders.inside(root, "default"), folders.inside(root, "defaultannot")
    return of_folders(root, images, masks) if images and masks else None


def sibling(images: str, names: tuple[str, ...]) -> str | None:
    """The folder whose path is that of `images`, with its last `images` part replaced by one of `names`."""
    parts = images.split(os.sep)
    for index in reversed(range(len(parts))):
        if parts[index].lower() in IMAGE_FOLDERS:
            for name in (*names, *map(str.capitalize, names)):
                if os.path.isdir(path := os.sep.join([*parts[:index], name, *parts[index + 1 :]])):
                    return path
    return None


def pair_place(place: str, masks: str | None, names: tuple[str, ...], root: str) -> Pairs:
    """The pairs for a folder or list of images. Masks are in `masks`, or in a sibling among `names`."""
    if os.path.isdir(place):
        inside = None if masks else pair_inside(place)
        return inside or pair_folders(place, masks or sibling(place, names))
    paths, problems = data_yaml.list_entry(place, root)
    result = Pairs(problems=problems)
    for folder, members in grouped((os.path.dirname(path), path) for path in paths).items():
        where = masks or sibling(folder, names)
        images = [(folders.key_of(path, folder), path) for path in members]
        result.extend(match(images, keyed(where) if where else [], where or "a masks folder"))
    result.unused_masks.clear()
    return result


def from_yaml(data: data_yaml.DataYaml) -> Paired:
    names = (data.masks_dir,) if data.masks_dir else MASK_FOLDERS
    splits = {split: Pairs() for split in data.splits}
    for split, entries in data.splits.items():
        for entry in entries:
            if entry.labels and not os.path.isdir(entry.labels):
                raise UserError(f"{data.file}: the masks of the {split} split must be a folder.")
            splits[split].extend(pair_place(entry.images, entry.labels, names, data.root))
    return Paired("images and masks, named by a data YAML", data.root, splits, list(data.warnings))


def from_places(places: Mapping[str, Sequence[str]]) -> Paired:
    """The pairs in the folders or lists that the config gives for each split."""
    splits = {split: Pairs() for split in places}
    for split, paths in places.items():
        for path in paths:
            splits[split].extend(pair_place(path, None, MASK_FOLDERS, os.path.dirname(path)))
    return Paired("images and masks", "", splits)
