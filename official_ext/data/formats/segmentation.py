"""Reads images with masks."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping, Sequence

from official_ext import kinds
from official_ext.data.formats import class_names, data_yaml, folders, locations, pairs, records, tfds
from official_ext.data.formats.masks import MaskDecoder, MaskOptions
from official_ext.data.source import UNLABELLED, Example, Item, Request, Source, Split

__all__ = ["MaskOptions", "read"]

PET_CLASSES = ("pet", "background", "border")
BINARY_CLASSES = ("background", "foreground")
_TFDS_MASKS = ("segmentation_mask", "segmentation_label", "segmentation", "mask", "label", "annotation")


def _classes(request: Request, options: MaskOptions, names: Sequence[str] | None) -> Sequence[str] | None:
    if options.binary:
        return request.classes or (names if names and len(names) == 2 else BINARY_CLASSES)
    return request.classes or names


def _trimap_decoder(request: Request, options: MaskOptions) -> tuple[MaskDecoder, Sequence[str]]:
    zero = "the value 0 is not a trimap's (1 pet, 2 background, 3 border). Correct the mask."
    if options.binary:
        return MaskDecoder(MaskOptions(), (zero, 1, 0, UNLABELLED)), request.classes or ("background", "pet")
    classes = request.classes or PET_CLASSES
    order = map(classes.index, PET_CLASSES) if set(PET_CLASSES) <= set(classes) else range(3)
    return MaskDecoder(MaskOptions(), (zero, *order)), classes


def _source(found: pairs.Paired, decoder: MaskDecoder, classes: Sequence[str] | None) -> Source:
    def items(split: pairs.Pairs) -> Iterator[Item]:
        for image, mask in split.pairs:
            peek = functools.partial(decoder.classes_in, mask)
            yield Item(image, functools.partial(decoder.load, image, mask), peek_classes=peek)

    splits = {
        name: Split(functools.partial(items, split), split.files, decoder.settings)
        for name, split in found.splits.items()
    }
    return Source(found.layout, splits, classes, problems=found.problems, warnings=found.warnings)


def _listed(layout: str, root: str, images: str, masks: str, lists: str | None) -> pairs.Paired:
    """Pairs from folders that may hold more images than the lists in `lists` name."""
    everything = pairs.pair_folders(images, masks)
    chosen = folders.split_lists(lists) if lists else {}
    return pairs.Paired(layout, root, pairs.select(everything, chosen, images) if chosen else {"train": everything})


def _named_classes(root: str) -> tuple[tuple[str, ...] | None, tuple[class_names.Color, ...]]:
    """The class names and colours in the files that labelling tools leave beside the masks."""
    if path := folders.child(root, "labelmap.txt", "class_dict.csv"):
        return class_names.read_color_map(path)
    for folder in (root, *folders.split_folders(root).values()):
        if path := folders.child(folder, "_classes.csv"):
            return class_names.read_value_table(path), ()
    return class_names.find_names(root), ()


def _names_annotation_files(data: data_yaml.DataYaml) -> bool:
    places = (entry.labels or entry.images for entries in data.splits.values() for entry in entries)
    return all(os.path.isfile(place) and folders.suffix(place) in (".json", ".xml") for place in places)


def _lacks_masks(found: pairs.Paired) -> bool:
    """Whether there is no mask image at all, so that the labels may be polygons."""
    return not any(split.pairs or split.unused_masks for split in found.splits.values())


def from_folder(request: Request, options: MaskOptions, root: str) -> Source | None:
    found: pairs.Paired | None
    if yaml_file := data_yaml.find(root):
        data = data_yaml.read(yaml_file)
        found = None if _names_annotation_files(data) else pairs.from_yaml(data)
        if found is None or _lacks_masks(found):
            return None
        names, colors = data.names, data.colors
        if data.ignore_colors and not options.ignore_color:
            first, *more = data.ignore_colors
            options = dataclasses.replace(options, ignore_color=first, more_ignore_colors=tuple(more))
    elif not os.path.isdir(root):
        return None
    elif (images := folders.inside(root, "images")) and (masks := folders.inside(root, "annotations", "trimaps")):
        found = _listed("Oxford-IIIT Pet", root, images, masks, os.path.dirname(masks))
        return _source(found, *_trimap_decoder(request, options))
    else:
        if (images := folders.inside(root, "jpegimages")) and (masks := folders.inside(root, "segmentationclass")):
            lists = folders.inside(root, "imagesets", "segmentation")
            found = _listed("Pascal VOC segmentation", root, images, masks, lists)
        else:
            found = pairs.find(root)
        if found is None:
            return None
        names, colors = _named_classes(root)
    classes = _classes(request, options, names)
    if options.colors:
        # The config's colours are in the order of the run's classes, whatever the files call them.
        return _source(found, MaskDecoder(options), classes)
    return _source(found, MaskDecoder.by_name(dataclasses.replace(options, colors=colors), names, classes), classes)


def from_places(request: Request, options: MaskOptions, places: Mapping[str, Sequence[str]]) -> Source | None:
    if any(folders.suffix(path) in (".json", ".xml") for paths in places.values() for path in paths):
        return None
    found = pairs.from_places(places)
    return None if _lacks_masks(found) else _source(found, MaskDecoder(options), _classes(request, options, None))


def _decode(decoder: MaskDecoder, image_key: str, mask_key: str, record: records.Record) -> Example:
    return decoder.example(record.blob(image_key), record.name, record.blob(mask_key), record.name)


def from_records(request: Request, options: MaskOptions, sets: locations.RecordSets) -> Source:
    splits = {}
    for split, found in sets.items():
        image_key, mask_key = "image/encoded", "image/segmentation/class/encoded"
        decoder, classes = MaskDecoder(options), _classes(request, options, None)
        if found.tfds:
            image_key = tfds.feature(found.tfds, "Image", ("image", "image_left"))
            mask_key = tfds.feature(found.tfds, "Image", _TFDS_MASKS, besides=image_key)
            if found.tfds.name == "oxford_iiit_pet":
                decoder, classes = _trimap_decoder(request, options)
        splits[split] = found.split(functools.partial(_decode, decoder, image_key, mask_key), decoder.settings)
    return Source(found.layout, splits, classes)


def read(request: Request, masks: MaskOptions = MaskOptions()) -> Source:  # noqa: B008  (it is frozen)
    """`readers.read` for photographs with masks."""
    from official_ext.data import readers  # They are built on this module.

    return readers.read(request, (kinds.Mask(),), masks)
