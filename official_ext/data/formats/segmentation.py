"""Reads images with masks."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from official_ext import kinds
from official_ext.data import images
from official_ext.data.formats import (
    class_names,
    data_yaml,
    folders,
    legends,
    locations,
    mask_folders,
    mask_rules,
    mask_survey,
    mask_values,
    pairs,
    records,
    stacks,
    tfds,
)
from official_ext.data.formats.legends import Legend
from official_ext.data.formats.mask_rules import Reading
from official_ext.data.formats.masks import MaskDecoder, MaskOptions
from official_ext.data.source import UNLABELLED, BadFileError, Example, Item, Request, Source, Split

__all__ = ["MaskOptions", "read"]

PET_CLASSES = ("pet", "background", "border")
_TFDS_MASKS = ("segmentation_mask", "segmentation_label", "segmentation", "mask", "label", "annotation")


def _trimaps(request: Request, options: MaskOptions) -> Reading:
    mask_rules.refuse_own_meanings(options, "Oxford-IIIT Pet")
    zero = "the value 0 is not a trimap's (1 pet, 2 background, 3 border). Correct the mask."
    if options.binary:
        return Reading(MaskDecoder(MaskOptions(), (zero, 1, 0, UNLABELLED)), request.classes or ("background", "pet"))
    classes = request.classes or PET_CLASSES
    order = map(classes.index, PET_CLASSES) if set(PET_CLASSES) <= set(classes) else range(3)
    return Reading(MaskDecoder(MaskOptions(), (zero, *order)), classes)


def _load_page(decoder: MaskDecoder, image: str, mask: str, image_page: int, mask_page: int) -> Example:
    pages = stacks.read_page(image, image_page), stacks.read_page(mask, mask_page)
    return decoder.example(pages[0], f"{image}#{image_page}", pages[1], f"{mask}#{mask_page}")


def _items_of_pair(decoder: MaskDecoder, image: str, mask: str, first_page_only: bool) -> list[Item]:
    pages = stacks.pages(image), stacks.pages(mask)
    if pages == ([0], [0]) or first_page_only:
        peek = functools.partial(decoder.classes_in, mask)
        return [Item(image, functools.partial(decoder.load, image, mask), peek_classes=peek)]
    if len(pages[0]) != len(pages[1]):
        raise BadFileError(
            image, f"has {len(pages[0])} pages, but its mask {mask} has {len(pages[1])}. Make them agree."
        )
    # Neighbouring pages are alike, so a stack is held out whole.
    return [
        Item(f"{image}#{page}", functools.partial(_load_page, decoder, image, mask, page, mask_page), image)
        for page, mask_page in zip(*pages, strict=True)
    ]


def _items(reading: Reading, found: pairs.Pairs, first_page_only: bool) -> Iterator[Item]:
    decoder = reading.decoder
    for image, mask in found.pairs:
        try:
            yield from _items_of_pair(decoder, image, mask, first_page_only)
        except BadFileError as error:
            yield Item(image, functools.partial(records.fail, error))
    yield from (Item(image, functools.partial(decoder.load_blank, image, reading.classes)) for image in found.blank)


def _is_stack(path: str) -> bool:
    with contextlib.suppress(BadFileError):
        return len(stacks.pages(path)) > 1
    return True


def source_of(
    request: Request, found: pairs.Paired, reading: Reading, left_out: Mapping[str, str] | None = None
) -> Source:
    """The examples of paired files. `left_out` has the reasons for files that `found` does not know of."""
    found.settle_missing_masks(request)
    paths = (path for split in found.splits.values() for path in split.files)
    first_pages = request.has_rule("first_pages") and any(map(_is_stack, paths)) and request.follows("first_pages")
    splits = {
        name: Split(
            functools.partial(_items, reading, split, first_pages),
            split.files,
            reading.decoder.settings,
        )
        for name, split in found.splits.items()
    }
    reasons = {**found.left_out, **(left_out or {})}
    return reading.source(found.layout, splits, found.warnings, problems=found.problems, left_out=reasons)


def _mask_file(path: str, page: int | None) -> tuple[bytes, str]:
    return (images.read_bytes(path) if page is None else stacks.read_page(path, page)), path


def _by_own_rule(request: Request, options: MaskOptions, found: pairs.Paired, legend: Legend) -> Source:
    paths = [mask for split in found.splits.values() for _, mask in split.pairs]
    paths = paths[:: math.ceil(len(paths) / request.survey_limit) or 1] if request.survey_limit else paths

    def masks() -> Iterator[mask_survey.Mask]:
        for path in paths:
            with contextlib.suppress(BadFileError):
                pages = stacks.pages(path)
                yield from (functools.partial(_mask_file, path, page if len(pages) > 1 else None) for page in pages)

    return source_of(request, found, mask_rules.choose(request, options, legend, paths, masks))


def _listed(layout: str, root: str, images: str, masks: str, lists: str | None) -> pairs.Paired:
    """Pairs from folders that may hold more images than the lists in `lists` name."""
    everything = pairs.pair_folders(images, masks)
    chosen = folders.split_lists(lists) if lists else {}
    return pairs.Paired(layout, root, pairs.select(everything, chosen, images) if chosen else {"train": everything})


def _has_black(path: str) -> bool:
    with contextlib.suppress(BadFileError):
        picture = images.open_picture(images.read_bytes(path), path)
        return picture.mode in ("P", "RGB", "RGBA") and not mask_values.rgb_of(picture).any(axis=2).all()
    return False


def _with_black(request: Request, options: MaskOptions, found: pairs.Paired, legend: Legend) -> Legend:
    """CVAT paints the background black, and its `label_colors.txt` leaves that out."""
    if options.colors or options.ignore_color == legends.BLACK or not folders.child(found.root, "label_colors.txt"):
        return legend
    whole, paths = legend.with_background(), [mask for split in found.splits.values() for _, mask in split.pairs]
    paths, has_blank = paths[: request.survey_limit], any(split.blank for split in found.splits.values())
    is_needed = whole != legend and (
        has_blank or request.remember(paths, "has black", lambda: any(map(_has_black, paths)))
    )
    return whole if is_needed and not request.follows("no_black_background", "label_colors.txt") else legend


def _by_legends(request: Request, options: MaskOptions, found: pairs.Paired) -> Source:
    """Reads by the files that labelling tools leave beside the masks. Splits exported apart have one each."""
    found.settle_missing_masks(request, tool_omits_blank=legends.is_cvat_export(found.root))
    by_split = legends.find(request, found.root)
    own = {split: by_split.get(split, by_split[""]) for split in found.splits}
    first, *others = dict.fromkeys(own.values()) or [Legend()]
    if request.has_rule("one_legend"):
        then = legends.as_released(request, found.root)
        missed = "the colour table by its header" if then.colors and then != first else ""
        request.follows("one_legend", "each split's masks by that split's own list of classes" if others else missed)
        return _by_own_rule(request, options, found, then)
    if not others:
        return _by_own_rule(request, options, found, _with_black(request, options, found, first))
    names = dict.fromkeys(
        name for legend in own.values() for name in class_names.without_ignore(legend.names, request.classes) or ()
    )
    request = dataclasses.replace(request, classes=request.classes or tuple(names))
    parts = {
        split: _by_own_rule(request, options, pairs.Paired("", "", {split: found.splits[split]}), legend)
        for split, legend in own.items()
    }
    warning = f"The splits of {found.root} have different lists of classes. Each is read by its own."
    whole = next(iter(parts.values()))
    return dataclasses.replace(
        whole,
        rules={**whole.rules, "legends": {split: dataclasses.asdict(legend) for split, legend in own.items()}},
        layout=found.layout,
        splits={split: part.splits[split] for split, part in parts.items()},
        problems=found.problems,
        warnings=[*found.warnings, warning],
        left_out=found.left_out,
    )


def from_folder(request: Request, options: MaskOptions, root: str) -> tuple[str, Callable[[], Source]] | None:
    """The layout that a folder or data YAML has, and a function that reads it."""
    found: pairs.Paired | None
    if yaml_file := data_yaml.find(root):
        data = data_yaml.read(yaml_file)
        if any(entry.labels and os.path.isfile(entry.labels) for each in data.splits.values() for entry in each):
            return None
        found, legend = pairs.from_yaml(data), Legend(data.class_names, data.codes, data.colors, data.ignore_colors)
        read = functools.partial(_by_own_rule, request, options, found, legend)
        return (found.layout, read) if found.has_masks else None
    if not os.path.isdir(root):
        return None
    if (photos := folders.inside(root, "images")) and (masks := folders.inside(root, "annotations", "trimaps")):
        pets = _listed("Oxford-IIIT Pet", root, photos, masks, os.path.dirname(masks))
        return pets.layout, lambda: source_of(request, pets, _trimaps(request, options))
    if (photos := folders.inside(root, "jpegimages")) and (masks := folders.inside(root, "segmentationclass")):
        lists = folders.inside(root, "imagesets", "segmentation")
        found = _listed("Pascal VOC segmentation", root, photos, masks, lists)
    else:
        found = pairs.find(root) or mask_folders.find(root) or pairs.find_default(root)
    return (found.layout, functools.partial(_by_legends, request, options, found)) if found else None


def from_places(
    request: Request, options: MaskOptions, places: Mapping[str, Sequence[str]]
) -> tuple[str, Callable[[], Source]] | None:
    """As `from_folder`, for the places that the config gives."""
    found = pairs.from_places(places)
    return (
        (found.layout, functools.partial(_by_own_rule, request, options, found, Legend())) if found.has_masks else None
    )


def _decode(decoder: MaskDecoder, image_key: str, mask_key: str, record: records.Record) -> Example:
    return decoder.example(record.blob(image_key), record.name, record.blob(mask_key), record.name)


def _mask_record(key: str, record: records.Record) -> Any:
    return record.blob(key), record.name


def _keys(found: records.RecordSet) -> tuple[str, str]:
    if not found.tfds:
        return "image/encoded", "image/segmentation/class/encoded"
    image_key = tfds.feature(found.tfds, "Image", ("image", "image_left"))
    return image_key, tfds.feature(found.tfds, "Image", _TFDS_MASKS, besides=image_key)


def _reading_of_records(request: Request, options: MaskOptions, sets: locations.RecordSets) -> Reading:
    if any(found.tfds and found.tfds.name == "oxford_iiit_pet" for found in sets.values()):
        return _trimaps(request, options)
    splits = [found.split(functools.partial(_mask_record, _keys(found)[1]), {}) for found in sets.values()]

    def masks() -> Iterator[Any]:
        for split in splits:
            with contextlib.suppress(BadFileError):
                yield from (item.load for item in itertools.islice(split.items(), request.survey_limit))

    files = [path for split in splits for path in split.files]
    return mask_rules.choose(request, options, Legend(), files, masks, [split.settings for split in splits])


def from_records(request: Request, options: MaskOptions, sets: locations.RecordSets) -> Source:
    reading = _reading_of_records(request, options, sets)
    splits = {
        name: found.split(functools.partial(_decode, reading.decoder, *_keys(found)), reading.decoder.settings)
        for name, found in sets.items()
    }
    return reading.source([*sets.values()][-1].layout, splits)


def read(request: Request, masks: MaskOptions = MaskOptions()) -> Source:  # noqa: B008  (it is frozen)
    """`readers.read` for photographs with masks."""
    from official_ext.data import readers  # They are built on this module.

    return readers.read(request, (kinds.Mask(),), masks)
