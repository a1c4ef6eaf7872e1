"""Photographs paired with mask images, in folders or as Pascal VOC and Oxford-IIIT Pet have them."""

import contextlib
import dataclasses
import functools
import io
import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
from PIL import Image

from official_ext import kinds
from official_ext.data import folders
from official_ext.data.images import decoding
from official_ext.data.readers.base import Reader, register
from official_ext.data.readers.parsers import (
    class_names,
    data_yaml,
    input_paths,
    legends,
    mask_decoder,
    mask_pairs,
    mask_rules,
)
from official_ext.data.readers.parsers.legends import Legend
from official_ext.data.readers.parsers.mask_decoder import MaskDecoder, MaskOptions
from official_ext.data.readers.parsers.mask_pairs import Paired
from official_ext.data.readers.parsers.mask_rules import Reading
from official_ext.data.source import UNLABELLED, BadFileError, Example, Item, Request, Source, Split, fail

MAX_PAGES = 10_000
# Among more folders, only those that are named for masks are opened.
MOST_FOLDERS = 8

_SAMPLE, _MOST_COLORS, _LEAST_FLAT_SHARE = 4, 64, 0.8
_NAMED = re.compile(r"mask|label|annot|truth|target|segm|semantic|manual|(?<![a-z])(?:gts?|anns?|segs?)(?![a-z])", re.I)

PETS, VOC = "Oxford-IIIT Pet", "Pascal VOC segmentation"
PET_CLASSES = ("pet", "background", "border")


def _tiff_pages(path: str) -> list[int]:
    """The pages that have the first one's size, which leaves out thumbnails. Any other file has only page 0."""
    if folders.suffix(path) not in (".tif", ".tiff"):
        return [0]
    found = [0]
    try:
        with Image.open(path, formats=["TIFF"]) as stack:
            size = stack.size
            for page in range(1, MAX_PAGES + 1):
                stack.seek(page)
                if stack.size == size and not decoding.is_overview_or_mask(stack):
                    found.append(page)
    except EOFError:
        return found
    except Exception as error:  # Pillow raises many kinds of error on damaged bytes.
        if len(found) == 1:
            return found  # The decoder says what is wrong with it.
        raise BadFileError(path, f"is broken after page {len(found)} ({error}). Replace it or remove it.") from None
    raise BadFileError(path, f"has more than the limit of {MAX_PAGES:,} pages. Cut it up.")


def _read_tiff_page(path: str, page: int) -> bytes:
    """One page as a file of its own, for the usual decoder."""
    try:
        with Image.open(path, formats=["TIFF"]) as stack:
            stack.seek(page)
            if stack.width * stack.height > decoding.MAX_PIXELS:
                raise ValueError(f"it is over the limit of {decoding.MAX_PIXELS:,} pixels")
            stack.copy().save(content := io.BytesIO(), "TIFF", compression="raw")
    except Exception as error:
        raise BadFileError(path, f"page {page + 1} cannot be read ({error}). Replace the file or remove it.") from None
    return content.getvalue()


@dataclasses.dataclass(frozen=True)
class _Appearance:
    size: tuple[int, ...] = ()
    colors: int = _MOST_COLORS + 1
    is_flat: bool = False

    def suits_a_mask(self, may_be_soft: bool) -> bool:
        return self.colors <= _MOST_COLORS or (may_be_soft and self.is_flat)


def _appearance(path: str) -> _Appearance:
    try:
        picture = decoding.open_picture(decoding.read_bytes(path), path)
    except BadFileError:
        return _Appearance()
    rows = np.asarray(picture if len(picture.getbands()) == 1 else picture.convert("RGB"))[:: 1 + picture.height // 64]
    values = rows if rows.ndim == 2 else rows @ np.array([1 << 16, 1 << 8, 1])
    is_flat = np.count_nonzero(values[:, 1:] == values[:, :-1]) > _LEAST_FLAT_SHARE * values.size
    return _Appearance(picture.size, len(mask_decoder.unique_values(values)), bool(is_flat))


def _may_be_masks(folder: str, is_named: bool) -> bool:
    first = list(itertools.islice(folders.walk(folder, folders.IMAGE_SUFFIXES), 1))
    if not first or (not is_named and folders.suffix(first[0]) in (".jpg", ".jpeg")):
        return False
    return _appearance(first[0]).suits_a_mask(is_named)


def _are_masks_of(photos: str, masks: str, is_named: bool) -> bool:
    found = mask_pairs.pair_folders(photos, masks)
    if len(found.pairs) <= max(len(found.problems), len(found.unused_masks)):
        return False
    sample = found.pairs[:: 1 + len(found.pairs) // _SAMPLE]
    looks = [(_appearance(photo), _appearance(mask)) for photo, mask in sample]
    if not all(photo.size == mask.size and mask.suits_a_mask(is_named) for photo, mask in looks):
        return False
    # Drawings and digits have few colours too, but in every class.
    is_plain = is_named and all(mask.suits_a_mask(False) for _, mask in looks)
    stands_out = is_plain or not any(photo.suits_a_mask(is_named) for photo, _ in looks)
    return stands_out and any(mask.colors > 1 for _, mask in looks)


def image_and_mask_folders(inside: Mapping[str, str], named_only: bool = False) -> Iterator[tuple[str, str]]:
    """Each folder of images with a folder of pictures that have their names and sizes, and few colours."""
    named = [name for name in inside if _NAMED.search(name)]
    tried = named if named_only or len(inside) > MOST_FOLDERS else list(inside)
    for masks in tried[:MOST_FOLDERS]:
        if _may_be_masks(inside[masks], masks in named):
            others = [name for name in inside if name != masks and (masks not in named or name not in named)]
            for photos in others[:MOST_FOLDERS]:
                if _are_masks_of(inside[photos], inside[masks], masks in named):
                    yield inside[photos], inside[masks]


def _only_folder_pair(folder: str) -> tuple[str, str] | None:
    found = list(itertools.islice(image_and_mask_folders(folders.subfolders(folder), named_only=True), 2))
    return found[0] if len(found) == 1 else None


def _find_by_content(root: str) -> Paired | None:
    """As `mask_pairs.find`, for folders such as `Original/` and `Ground Truth/`, at the top or in each split."""
    if found := _only_folder_pair(root):
        return mask_pairs.of_folders(root, *found)
    return mask_pairs.in_split_folders(
        root, lambda folder: mask_pairs.pair_folders(*pair) if (pair := _only_folder_pair(folder)) else None
    )


def trimap_reading(request: Request, options: MaskOptions) -> Reading:
    mask_rules.refuse_own_meanings(options, PETS)
    zero = "the value 0 is not a trimap's (1 pet, 2 background, 3 border). Correct the mask."
    if options.binary:
        return Reading(MaskDecoder(MaskOptions(), (zero, 1, 0, UNLABELLED)), request.classes or ("background", "pet"))
    classes = request.classes or PET_CLASSES
    order = map(classes.index, PET_CLASSES) if set(PET_CLASSES) <= set(classes) else range(3)
    return Reading(MaskDecoder(MaskOptions(), (zero, *order)), classes)


def _load_page(decoder: MaskDecoder, image: str, mask: str, image_page: int, mask_page: int) -> Example:
    pages = _read_tiff_page(image, image_page), _read_tiff_page(mask, mask_page)
    return decoder.example(pages[0], f"{image}#{image_page}", pages[1], f"{mask}#{mask_page}")


def _items_of_pair(decoder: MaskDecoder, image: str, mask: str, first_page_only: bool) -> list[Item]:
    pages = _tiff_pages(image), _tiff_pages(mask)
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


def _items(reading: Reading, found: mask_pairs.Pairs, first_page_only: bool) -> Iterator[Item]:
    decoder = reading.decoder
    for image, mask in found.pairs:
        try:
            yield from _items_of_pair(decoder, image, mask, first_page_only)
        except BadFileError as error:
            yield Item(image, functools.partial(fail, error))
    yield from (Item(image, functools.partial(decoder.load_blank, image, reading.classes)) for image in found.blank)


def _is_stack(path: str) -> bool:
    with contextlib.suppress(BadFileError):
        return len(_tiff_pages(path)) > 1
    return True


def source_from_pairs(
    request: Request, found: Paired, reading: Reading, left_out: Mapping[str, str] | None = None
) -> Source:
    """The examples of paired files. `left_out` has the reasons for files that `found` does not know of."""
    found.apply_missing_labels(request)
    paths = (path for split in found.splits.values() for path in split.files)
    first_pages = request.has_rule("first_pages") and any(map(_is_stack, paths)) and request.follows("first_pages")
    splits = {
        name: Split(functools.partial(_items, reading, split, first_pages), split.files, reading.decoder.settings)
        for name, split in found.splits.items()
    }
    reasons = {**found.left_out, **(left_out or {})}
    return reading.source(found.layout, splits, found.warnings, problems=found.problems, left_out=reasons)


def _mask_file(path: str, page: int | None) -> tuple[bytes, str]:
    return (decoding.read_bytes(path) if page is None else _read_tiff_page(path, page)), path


def _by_own_rule(request: Request, options: MaskOptions, found: Paired, legend: Legend) -> Source:
    paths = found.masks
    paths = paths[:: math.ceil(len(paths) / request.survey_limit) or 1] if request.survey_limit else paths

    def masks() -> Iterator[mask_rules.MaskBytes]:
        for path in paths:
            with contextlib.suppress(BadFileError):
                pages = _tiff_pages(path)
                yield from (functools.partial(_mask_file, path, page if len(pages) > 1 else None) for page in pages)

    return source_from_pairs(request, found, mask_rules.choose(request, options, legend, paths, masks))


def _listed_pairs(layout: str, root: str, images: str, masks: str, lists: str | None) -> Paired:
    """Pairs from folders that may hold more images than the lists in `lists` name."""
    everything = mask_pairs.pair_folders(images, masks)
    chosen = folders.split_lists(lists) if lists else {}
    splits = mask_pairs.select(everything, chosen, images) if chosen else {"train": everything}
    return Paired(layout, root, splits)


def _has_black(path: str) -> bool:
    with contextlib.suppress(BadFileError):
        picture = decoding.open_picture(decoding.read_bytes(path), path)
        return picture.mode in ("P", "RGB", "RGBA") and not mask_decoder.rgb_of(picture).any(axis=2).all()
    return False


def _with_black(request: Request, options: MaskOptions, found: Paired, legend: Legend) -> Legend:
    """CVAT paints the background black, and its `label_colors.txt` leaves that out."""
    if options.colors or options.ignore_color == legends.BLACK or not folders.child(found.root, "label_colors.txt"):
        return legend
    if (whole := legend.with_background()) == legend:
        return legend
    paths, has_blank = found.masks[: request.survey_limit], any(split.blank for split in found.splits.values())
    is_needed = has_blank or request.remember(paths, "has black", lambda: any(map(_has_black, paths)))
    return whole if is_needed and not request.follows("no_black_background", "label_colors.txt") else legend


def _by_legends(request: Request, options: MaskOptions, found: Paired) -> Source:
    """Reads by the files that labelling tools leave beside the masks. Splits exported apart have one each."""
    found.apply_missing_labels(request, tool_omits_blank=legends.is_cvat_export(found.root))
    by_split = legends.find(request, found.root)
    own = {split: by_split.get(split, by_split[""]) for split in found.splits}
    first, *others = dict.fromkeys(own.values()) or [Legend()]
    if request.has_rule("one_legend"):
        then = legends.find_one(request, found.root)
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
        split: _by_own_rule(request, options, Paired("", "", {split: found.splits[split]}), legend)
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


@register("masks")
class MaskImages(Reader):
    label_kinds: ClassVar[Sequence[kinds.Kind]] = (kinds.Mask(),)
    layouts: ClassVar[Sequence[str]] = (
        "images/ and masks/, each with or without split folders such as train/ and val/",
        "<split>/images/ and <split>/masks/",
        "Pascal VOC: JPEGImages/ and SegmentationClass/",
        "Oxford-IIIT Pet: images/ and annotations/trimaps/",
        "a data YAML",
    )
    priority = -9
    reads_input_paths = has_own_settings = True

    # The classes, where the config or a data YAML places the files. Otherwise files beside the masks give them.
    _legend: Legend | None = None

    def _pairs(self, root: str) -> Paired | None:
        if not root:
            self._legend, places = Legend(), input_paths.plain(self.request)
            return mask_pairs.from_places(places)
        if data := data_yaml.load(root):
            self._legend = Legend(data.class_names, data.codes, data.colors, data.ignore_colors)
            labels = (entry.labels for entries in data.splits.values() for entry in entries if entry.labels)
            return None if any(map(os.path.isfile, labels)) else mask_pairs.from_yaml(data)
        if not os.path.isdir(root):
            return None
        if (photos := folders.inside(root, "images")) and (masks := folders.inside(root, "annotations", "trimaps")):
            return _listed_pairs(PETS, root, photos, masks, os.path.dirname(masks))
        if (photos := folders.inside(root, "jpegimages")) and (masks := folders.inside(root, "segmentationclass")):
            lists = folders.inside(root, "imagesets", "segmentation")
            return _listed_pairs(VOC, root, photos, masks, lists)
        return mask_pairs.find(root) or _find_by_content(root) or mask_pairs.find_default(root)

    def find(self) -> str | None:
        found = self._pairs(self.request.location)
        if found is None or (self._legend and not found.has_masks):
            return None
        self._found = found
        return found.layout

    def read(self) -> Source:
        request, options, found = self.request, self.task_options, self._found
        if found.layout == PETS:
            return source_from_pairs(request, found, trimap_reading(request, options))
        if self._legend:
            return _by_own_rule(request, options, found, self._legend)
        return _by_legends(request, options, found)
