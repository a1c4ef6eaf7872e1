"""Cityscapes as published, with its 19 training classes."""

import os
import re
from collections.abc import Sequence

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import folders
from official_ext.data.readers import masks
from official_ext.data.readers.base import Reader, register
from official_ext.data.readers.parsers import class_names, data_yaml, legends, mask_pairs, mask_rules
from official_ext.data.readers.parsers.mask_decoder import MaskDecoder, MaskOptions
from official_ext.data.source import UNLABELLED, BadFileError, Source, grouped

# In the order of the training ids, each with its label id. The other ids up to 33 are not scored.
LABEL_IDS = {
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}

_IMAGE = re.compile(r"(.*)_leftimg8bit", re.IGNORECASE)
_LABEL = re.compile(r"(.*)_gt(?:fine|coarse)_(\w+)", re.IGNORECASE)
_SORTS = _BY_LABEL_ID, _BY_TRAIN_ID = "labelids", "labeltrainids"
# Datumaro numbers "no label" after the 19 training classes.
_DATUMARO_VOID = 19


def _part(root: str, name: str) -> str | None:
    """Each of the two downloads may have been unpacked into a folder of its own."""
    return folders.inside(root, name) or folders.inside(root, f"{name}_trainvaltest", name)


def _label_files(folder: str) -> dict[str, list[tuple[str, str]]]:
    """The files of each sort, such as `labelids`, with their frames' names."""
    named = ((_LABEL.fullmatch(folders.key_of(path, folder)), path) for path in folders.walk(folder, (".png", ".json")))
    return grouped((match[2].lower(), (match[1], path)) for match, path in named if match)


def _frames(folder: str) -> list[tuple[str, str]]:
    return [(match[1] if (match := _IMAGE.fullmatch(key)) else key, path) for key, path in mask_pairs.keyed(folder)]


@register("cityscapes")
class Cityscapes(Reader):
    label_kinds = (kinds.Mask(),)
    layouts = ("Cityscapes: leftImg8bit/ and gtFine/",)
    priority = -8
    supersedes = ("masks",)

    def _places(self, root: str) -> dict[str, list[tuple[str, str]]]:
        """Each split's folders of images and of labels."""
        if data := data_yaml.load(root):
            self._names = None if data.codes else data.class_names
            places = {
                split: [(each.images, each.labels or each.images.replace("leftImg8bit", "gtFine")) for each in entries]
                for split, entries in data.splits.items()
            }
            are_folders = all(os.path.isdir(path) for each in places.values() for pair in each for path in pair)
            return places if are_folders and not (data.codes or data.colors) else {}
        if not os.path.isdir(root):
            return {}
        images = _part(root, "leftimg8bit") or folders.inside(root, "imgsfine", "leftimg8bit")
        images = images or mask_pairs.named_folder(root, mask_pairs.IMAGE_FOLDERS)
        labels = (
            _part(root, "gtfine") or _part(root, "gtcoarse") or mask_pairs.named_folder(root, mask_pairs.MASK_FOLDERS)
        )
        if not (images and labels):
            return {}
        self._names, labelled = None, folders.split_folders(labels)
        divided = folders.split_folders(images)
        return {s: [(path, labelled.get(s, labels))] for s, path in divided.items()} or {"train": [(images, labels)]}

    def find(self) -> str | None:
        self._found = self._places(self.request.location)
        for images, labels in (pair for each in self._found.values() for pair in each):
            first = next(folders.walk(images, folders.IMAGE_SUFFIXES), "")
            if _IMAGE.fullmatch(folders.key_of(first, images)) and _label_files(labels).keys() & _SORTS:
                return os.path.basename(first)
        return None

    def _listed_classes(self) -> Sequence[str]:
        """CVAT exports any classes in this layout, and lists them in the order of their ids."""
        root = self.request.location
        path = os.path.isdir(root) and folders.child(root, "label_colors.txt")
        legend = legends.read_colors(path) if path else legends.Legend()
        whole = legend.with_background()
        if whole != legend and not self.request.follows("no_black_background", "label_colors.txt"):
            legend = whole
        return legend.names or ()

    def _reading(self, sort: str) -> mask_rules.Reading:
        own = self._listed_classes() if sort == _BY_LABEL_ID else ()
        # Datumaro writes the names with no spaces, and calls either sort of file `labelIds`.
        listed = {name.replace(" ", ""): index for index, name in enumerate(own)}
        values = [listed.get(name.replace(" ", "")) for name in LABEL_IDS]
        are_train_ids = values == list(range(_DATUMARO_VOID)) and own[_DATUMARO_VOID:] == ("background",)
        if are_train_ids or values == list(LABEL_IDS.values()):
            is_as_published = "traffic light" in own and "traffic sign" in own and not are_train_ids
            if is_as_published or not self.request.follows("cityscapes_names_by_index"):
                own, sort = (), _BY_TRAIN_ID if are_train_ids else sort
        void = None if own else _DATUMARO_VOID if sort == _BY_TRAIN_ID else 0
        mask_rules.require_published_values(self.task_options, "Cityscapes", void)
        if own:
            wanted, rule = self.request.classes or own, {"description": "mask values index label_colors.txt"}
            decoder = MaskDecoder.by_name(MaskOptions(), own, wanted)
            return mask_rules.Reading(decoder, wanted, None, {"cityscapes": rule})
        if self._names and len(self._names) != len(LABEL_IDS) and sort == _BY_LABEL_ID:
            raise UserError(
                f"{self.request.location}: 'names' has {len(self._names)} names, but Cityscapes has 19 training"
                " classes. Remove it."
            )
        names = self._names or tuple(LABEL_IDS)
        classes = self.request.classes or names
        table = class_names.table_by_name(names, classes) or tuple(range(len(names)))
        if sort == _BY_TRAIN_ID:
            void = _DATUMARO_VOID if len(names) <= _DATUMARO_VOID else None
            rule = {"description": f"masks hold training ids; {f'{void} or ' if void else ''}255 has no label"}
            return mask_rules.Reading(
                MaskDecoder(MaskOptions(), table, void_value=void), classes, None, {"cityscapes": rule}
            )
        by_id = dict(zip(LABEL_IDS.values(), table, strict=True))
        decoder = MaskDecoder(MaskOptions(), tuple(by_id.get(value, UNLABELLED) for value in range(max(by_id) + 1)))
        ids = dict(zip(names, LABEL_IDS.values(), strict=True))
        rule = {"description": "masks hold label ids (labelIds); those outside the 19 training classes have no label"}
        # Predictions get these ids, which the data set's own scoring takes.
        class_ids = [ids.get(name, name) for name in class_names.indices(classes)]
        return mask_rules.Reading(decoder, classes, class_ids, {"cityscapes": rule})

    def read(self) -> Source:
        labels = {folder: _label_files(folder) for each in self._found.values() for _, folder in each}
        counts = {sort: sum(len(each.get(sort, ())) for each in labels.values()) for sort in _SORTS}
        sort = max(counts, key=counts.__getitem__)
        reading, splits = self._reading(sort), {split: mask_pairs.Pairs() for split in self._found}
        for split, places in self._found.items():
            for images, folder in places:
                splits[split].extend(mask_pairs.match(_frames(images), labels[folder].get(sort, ()), folder))
        left_out = {}
        if len(splits) > 1 and "test" in splits and _is_withheld(splits["test"], reading.decoder):
            left_out = dict.fromkeys(splits.pop("test").files, "the test split, whose labels are not published")
        found = mask_pairs.Paired("Cityscapes", self.request.location, splits)
        is_export = os.path.isdir(found.root) and legends.is_cvat_export(found.root)
        found.apply_missing_labels(self.request, is_export and "background" in (reading.classes or ()))
        copies = [path for each in labels.values() for other in each.keys() - {sort} for _, path in each[other]]
        left_out |= dict.fromkeys(copies, "the same labels in other forms")
        return masks.source_from_pairs(self.request, found, reading, left_out)


def _is_withheld(test: mask_pairs.Pairs, decoder: MaskDecoder) -> bool:
    """The published test masks show only the car's bonnet and the border."""
    try:
        return all(decoder.classes_in(mask) == [UNLABELLED] for _, mask in test.pairs[:3]) and bool(test.pairs)
    except BadFileError:
        return False
