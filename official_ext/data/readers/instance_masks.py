"""Mask images whose values number the objects, as Cellpose, StarDist, napari, Pascal VOC and CVAT write them."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.common.registry import AUTO
from official_ext.common.settings import setting
from official_ext.data import folders
from official_ext.data.examples import spread
from official_ext.data.images import decoding
from official_ext.data.readers import masks
from official_ext.data.readers.base import register
from official_ext.data.readers.parsers import class_names, mask_decoder, mask_pairs, rasterize, shapes
from official_ext.data.readers.parsers.mask_decoder import MaskDecoder, MaskOptions
from official_ext.data.readers.parsers.mask_rules import Reading
from official_ext.data.source import BadFileError, Example, Item, Source, Split, note

NAME, VALUES, REGIONS = "instance_masks", "values", "regions"
_FOLDERS = ("instances", "instance_masks", "instance_labels", "inst")
_SAMPLE = 200
# Pascal VOC's and DAVIS's palettes have this for the pixels with no label.
_VOID = 255
# With this many values, of which most lie only on lines, a mask has soft edges.
_SOFT_VALUES = 16


@dataclasses.dataclass(frozen=True)
class Options:
    objects: str = setting(
        AUTO,
        "What one object is: all the pixels of a value, or a connected region of one. By default, regions if no mask"
        " has two values beside 0.",
        choices=(AUTO, VALUES, REGIONS),
    )


def _by_value(numbers: np.ndarray) -> Iterator[shapes.Bitmap]:
    """The pixels of each value above 0, within their box."""
    from scipy import ndimage  # It is slow to import.

    ranks = np.searchsorted([0, *(value for value in mask_decoder.unique_values(numbers) if value > 0)], numbers)
    for rank, (rows, columns) in enumerate(ndimage.find_objects(ranks), 1):
        yield shapes.Bitmap(ranks[rows, columns] == rank, columns.start, rows.start)


def _by_region(patch: shapes.Bitmap) -> Iterator[shapes.Bitmap]:
    for region in _by_value(cv2.connectedComponents(patch.pixels.view(np.uint8))[1]):
        yield shapes.Bitmap(region.pixels, patch.left + region.left, patch.top + region.top)


@dataclasses.dataclass(frozen=True)
class _Decoder(MaskDecoder):
    """Its examples have objects of one class, with the `fields` that the task wants."""

    fields: Sequence[kinds.FieldKind] = ()
    splits_regions: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return {"objects": REGIONS if self.splits_regions else VALUES}

    def _labels(self, picture: Image.Image, name: str) -> np.ndarray:
        if len(picture.getbands()) > 1 and picture.format != "JPEG":
            return np.asarray(mask_decoder.rgb_of(picture) @ np.array([1 << 16, 1 << 8, 1], np.int32))
        numbers = mask_decoder.pixel_values(picture, name)
        if picture.mode == "P" and 0 < numbers.max(initial=0, where=numbers != _VOID) < _VOID - 1:
            numbers[numbers == _VOID] = 0
        return numbers

    def patches(self, numbers: np.ndarray, name: str) -> list[shapes.Bitmap]:
        patches = list(_by_value(numbers))
        lines = sum(not mask_decoder.flat_pixels(each.pixels, each.pixels) for each in patches)
        if len(patches) >= _SOFT_VALUES and 2 * lines > len(patches):
            raise BadFileError(
                name,
                f"{lines} of its {len(patches)} values lie only on lines, as on soft edges, so they number no objects."
                " Save it with no smoothing, or use --experiment=segment.",
            )
        return [region for each in patches for region in _by_region(each)] if self.splits_regions else patches

    def objects(self, image: np.ndarray, patches: Sequence[shapes.Bitmap], classes: Sequence[int]) -> Example:
        drawn, size = [shapes.bitmap("", each.pixels, each.left, each.top) for each in patches], image.shape[:2]
        corners = np.reshape([each.corners for each in drawn], (-1, 4))
        return {
            "image": image,
            "boxes": (corners[:, [1, 0, 3, 2]] / (*size, *size)).astype(np.float32),
            "classes": np.array(classes, np.int64),
            "area": np.array([np.count_nonzero(each.pixels) for each in patches], np.float32),
            **{field.name: field.read(drawn, size) for field in self.fields},
        }

    def example(self, image_data: bytes, image_name: str, mask_data: bytes, mask_name: str) -> Example:
        pair = super().example(image_data, image_name, mask_data, mask_name)
        patches = self.patches(pair["mask"], mask_name)
        return self.objects(pair["image"], patches, [0] * len(patches))

    def classes_in(self, mask_path: str) -> list[int]:
        return [0]

    def load_blank(self, image_path: str, classes: Sequence[str] | None) -> Example:
        note("images with no mask, taken to hold no objects")
        return self.objects(decoding.read_image(image_path), [], [])


def _with_classes(decoder: _Decoder, item: Item, path: str | None, names: Sequence[str], index: Any) -> Example:
    """`item` has a mask of classes, and `path` one of objects. Each object has the class of most of its pixels."""
    pair = item.load()
    is_object = np.isin(pair["mask"], [label for label, name in enumerate(names) if not rasterize.is_background(name)])
    if path is None and is_object.any():
        raise BadFileError(item.name, "has no mask of the same name in SegmentationObject. Add it.")
    numbers = decoder.decode(decoding.read_bytes(path), path) if path else np.zeros(is_object.shape, np.int16)
    if numbers.shape != is_object.shape:
        raise BadFileError(path or "", "is not of the size of its mask in SegmentationClass. Give them one size.")
    patches, classes = decoder.patches(numbers * is_object, path or ""), []
    for each in patches:
        under = pair["mask"][each.top :, each.left :][: each.pixels.shape[0], : each.pixels.shape[1]][each.pixels]
        classes.append(index.of(names[int(np.bincount(under).argmax())], path))
    return decoder.objects(pair["image"], patches, classes)


def _items_with_classes(split: Split, paths: Mapping[str, str], decoder: _Decoder, *classes: Any) -> Iterator[Item]:
    for item in split.items():
        load = functools.partial(_with_classes, decoder, item, paths.get(item.name), *classes)
        yield Item(item.name, load, item.group)


@register(NAME, Options)
class NumberedMasks(masks.MaskImages):
    label_kinds = (kinds.Boxes(fields=[kinds.InstanceMasks()]),)
    layouts = ("for segment_instances, images/ and masks/ whose values number the objects", "a data YAML")

    def rank(self) -> float:
        """After the formats of shapes, since masks/ may hold classes; but before them in a folder named for objects."""
        root = self.request.location
        is_named = os.path.isdir(root) and mask_pairs.named_folder(root, (*_FOLDERS, "segmentationobject"))
        return -2 if is_named else self.priority

    def _pairs(self, root: str) -> mask_pairs.Paired | None:
        # Boxes alone are seldom what masks are given for, and most masks hold classes.
        if not self.wanted[0].further_fields and self.request.format != NAME:
            return None
        if os.path.isdir(root) and (numbered := mask_pairs.named_folder(root, _FOLDERS)):
            images = mask_pairs.named_folder(root, mask_pairs.IMAGE_FOLDERS)
            if images and not folders.inside(root, "segmentationclass"):
                return mask_pairs.of_folders(root, images, numbered)
        found = super()._pairs(root)
        holds_classes = found and found.layout in (masks.PETS, masks.VOC)
        return None if holds_classes and not folders.inside(root, "segmentationobject") else found

    def _are_binary(self, decoder: _Decoder) -> bool:
        paths = self._found.masks
        for path in (paths[at] for at in spread(len(paths), _SAMPLE)):
            with contextlib.suppress(BadFileError):  # It is named when its split is checked.
                values = mask_decoder.unique_values(decoder.decode(decoding.read_bytes(path), path))
                if sum(value > 0 for value in values) > 1:
                    return False
        return bool(paths)

    def _read_with_classes(self, decoder: _Decoder) -> Source:
        """Pascal VOC's layout, which CVAT writes too: SegmentationClass/ beside SegmentationObject/."""
        request, root = dataclasses.replace(self.request, classes=None), self.request.location
        semantic = masks.MaskImages(request, None, (kinds.Mask(),), MaskOptions())
        semantic.find()
        source = semantic.read()
        if not (names := source.classes):
            raise UserError(f"{root}: no file names the classes of SegmentationClass. Add labelmap.txt or classes.txt.")
        index = self.class_index(name for name in names if not rasterize.is_background(name))
        folder = folders.inside(root, "segmentationobject")
        paths = dict(mask_pairs.pair_folders(folders.inside(root, "jpegimages") or root, folder).pairs)
        splits = {
            name: Split(
                functools.partial(_items_with_classes, split, paths, decoder, names, index),
                [*split.files, *(paths[path] for path in map(os.fspath, split.files) if path in paths)],
                {**split.settings, **decoder.settings, "names": list(names), "classes": list(index.names)},
            )
            for name, split in source.splits.items()
        }
        return dataclasses.replace(source, splits=splits, classes=index.names, class_ids=None)

    def read(self) -> Source:
        fields, chosen = self.wanted[0].further_fields, self.options.objects
        decoder = _Decoder(MaskOptions(), fields=fields, splits_regions=chosen == REGIONS)
        if self._found.layout == masks.VOC:
            return self._read_with_classes(decoder)
        given = self.request.classes or (self._legend and self._legend.names) or ()
        classes = self.request.classes or [name for name in given if not rasterize.is_background(name)]
        if len(classes) > 1:
            raise UserError(
                f"{self._found.root or self._found.masks[0]}: masks that number their objects have one class, not"
                f" {len(classes)}. If the values are classes, use --experiment=segment. For objects of several classes,"
                " export COCO JSON, or Pascal VOC's SegmentationClass/ and SegmentationObject/."
            )
        warnings = []
        if chosen == AUTO and self._are_binary(decoder):
            decoder = dataclasses.replace(decoder, splits_regions=True)
            warnings.append(
                "No mask has two values beside 0, so each connected region is read as an object, and objects that touch"
                f" as one. If a mask is one object, set task.data.format={NAME} and task.data.format.objects={VALUES}."
            )
        names = [class_names.clean(name) for name in classes] or [shapes.UNNAMED_CLASS]
        return masks.source_from_pairs(self.request, self._found, Reading(decoder, names, warnings=warnings))
