"""One rule for all of a data set's masks, and the codes and colours that predictions get back."""

import io

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext import UserError, kinds
from official_ext.data.readers import masks
from official_ext.data.readers.parsers.mask_decoder import MaskOptions
from tests.data.readers.writers import at, encode, flat, load, read_masks, rules_of_format, write, write_records

RED, GREEN, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 0)


def bands(*values, dtype=np.uint8):
    """Each value has 60 pixels."""
    return np.repeat(np.array(values, dtype), 6, axis=0)[:, None].repeat(10, axis=1)


def paletted(indices, *colors):
    picture = Image.fromarray(bands(*indices))
    picture.putpalette([part for color in colors for part in color])
    return picture


def soft_disc():
    distance = np.hypot(*np.mgrid[-20:20, -20:20])
    return (np.clip((14 - distance) / 4, 0, 1) * 237).astype(np.uint8)


def masks_in(root, *masks, yaml=None):
    for number, mask in enumerate(masks):
        width, height = mask.size if isinstance(mask, Image.Image) else mask.shape[1::-1]
        write(root / f"images/train/{number}.png", flat(number, width, height))
        write(root / f"masks/train/{number}.png", encode(mask))
    if yaml:
        write(root / "data.yaml", f"train: images/train\n{yaml}")
    return root


def read(root, classes=None, rules=None, **options):
    request = at(root, classes=classes and tuple(classes), rules=rules)
    return read_masks(request, MaskOptions(**options))


def labels(source):
    loaded = load(source)
    assert not loaded.problems
    return [example["mask"][::6, 0].tolist() for example in loaded.examples]


@pytest.mark.parametrize(
    ("values", "settings", "classes", "ids", "expected"),
    [
        ([(0, 128), (0, 255)], {}, ("0", "128", "255"), [0, 128, 255], [[0, 1], [0, 2]]),
        ([(0, 85, 170, 255)], {"classes": "abcd"}, tuple("abcd"), [0, 85, 170, 255], [[0, 1, 2, 3]]),
        ([(0, 100, 200, 255)], {"classes": "abc"}, tuple("abc"), [0, 100, 200], [[0, 1, 2, -1]]),
        ([(10, 80), (40,)], {}, ("10", "40", "80"), [10, 40, 80], [[0, 2], [1]]),
        ([(0, 1, 2, 3)], {"classes": "abc", "ignore_label": 0}, tuple("abc"), [1, 2, 3], [[-1, 0, 1, 2]]),
        ([(0, 3), (0, 1)], {"classes": "abc", "ignore_label": 0}, tuple("abc"), [1, 2, 3], [[-1, 2], [-1, 0]]),
        ([(0, 1, 2)], {"classes": ["void", "a", "b"], "ignore_label": 0}, ("void", "a", "b"), None, [[-1, 1, 2]]),
        ([(1, 2, 3)], {"classes": "abc"}, tuple("abc"), [1, 2, 3], [[0, 1, 2]]),
        ([(0, 128, 255)], {"class_values": (128, 0)}, ("128", "0"), [128, 0], [[1, 0, -1]]),
        ([(0, 10), (20,)], {}, ("0", "10", "20"), [0, 10, 20], [[0, 1], [2]]),
        ([(0, 15, 255)], {}, None, None, [[0, 15, -1]]),
    ],
)
def test_the_values_of_all_masks_decide_their_classes(tmp_path, values, settings, classes, ids, expected):
    source = read(masks_in(tmp_path, *(bands(*each) for each in values)), **settings)
    assert (source.classes, source.class_ids, labels(source)) == (classes, ids, expected)


@pytest.mark.parametrize(
    ("masks", "settings", "message"),
    [
        ([bands(0, 29, 76, 255)], {}, r"255 could be a class.*class_values=\[0, 29, 76, 255\]"),
        ([bands(0, 1, 2)], {"classes": "abc", "ignore_label": 0}, r"name of 0 or of 1.*class_values=\[1, 2, 3\]"),
        ([bands(0, 1)], {"classes": "abc", "class_values": (0, 1)}, "3 classes"),
        ([bands(10, 40, 80)], {"classes": "abc"}, "no indices of the 3 classes.*class_values"),
        ([bands(0, 1), bands(0, 255)], {}, r"others 0 and 255.*class_values=\[0, 1\]"),
        ([bands(*range(12)), bands(*range(5))], {}, "numbered objects.*foreground_from=1"),
        ([bands(0, 9, 65_535, dtype=np.uint16)], {}, "ignore_label=65535"),
        ([bands(0, 1)], {"foreground_from": 1}, "is for binary masks"),
        ([paletted((0, 1), BLACK, RED), paletted((0, 1), BLACK, GREEN)], {}, r"index 1 is \(255, 0, 0\) in .*0.png"),
        ([paletted((0, 1), BLACK, RED), paletted((0, 2), BLACK, GREEN, RED)], {}, "is index 1 in"),
        ([paletted((0, 1), BLACK, RED), paletted((0, 1), RED, BLACK)], {"binary": True}, "palettes differ"),
    ],
)
def test_two_readings_are_refused_with_the_setting_that_settles_it(tmp_path, masks, settings, message):
    with pytest.raises(UserError, match=message):
        read(masks_in(tmp_path, *masks), **settings)


@pytest.mark.parametrize(
    ("masks", "settings"),
    [
        ([bands(0, 65_535, dtype=np.uint16)] * 2, {}),
        ([bands(0, 1), bands(0, 255)], {"task.binary_masks": True, "task.ignore_label": None}),
        ([bands(*range(12)), bands(*range(5))], {"task.foreground_from": 1}),
    ],
)
def test_segment_keeps_every_foreground_pixel(tmp_path, masks, settings):
    found = official_ext.check("segment", data=masks_in(tmp_path, *masks), params_override=settings)
    assert found.splits["train"].class_counts["foreground"] == sum(map(np.count_nonzero, masks))


def test_palettes_that_differ_are_read_as_told(tmp_path):
    masks_in(tmp_path, paletted((0, 1), BLACK, RED), paletted((0, 1), BLACK, GREEN))
    assert labels(read(tmp_path, colors=(BLACK, RED, GREEN))) == [[0, 1], [0, 2]]
    assert labels(read(tmp_path, class_values=(0, 1))) == [[0, 1], [0, 1]]


def test_an_optimisers_grey_palettes_are_read_by_level(tmp_path):
    masks_in(tmp_path, paletted((0, 1), BLACK, (2, 2, 2)), paletted((0, 1), (1, 1, 1), BLACK), bands(2, 1))
    assert labels(read(tmp_path)) == [[0, 2], [1, 0], [2, 1]]


def test_a_stray_value_is_not_taken_for_a_class(tmp_path):
    masks_in(tmp_path, bands(0, 1), bands(0, 7), yaml="names: [a, b, c]")
    found = official_ext.check("icnet_custom", data=tmp_path)
    assert found.problems[0].file.endswith("1.png") and "7" in found.problems[0].message


@pytest.mark.parametrize("objects", [range(40), range(0, 4000, 100), range(0, 256, 5)])
def test_numbered_objects_are_all_foreground(tmp_path, objects):
    masks_in(tmp_path, bands(*objects, dtype=np.uint16), bands(0, 1, 2))
    assert labels(read(tmp_path, binary=True, ignore_label=None)) == [[0] + [1] * (len(objects) - 1), [0, 1, 1]]


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 57, 58, 90), range(0, 256, 25), (0, 300, 301)])
def test_a_few_values_in_a_binary_mask_are_never_erased(tmp_path, values):
    masks_in(tmp_path, bands(*values, dtype=np.uint16))
    assert "task.foreground_from" in load(read(tmp_path, binary=True, ignore_label=None)).problems[0]
    assert labels(read(tmp_path, binary=True, foreground_from=1)) == [[0] + [1] * (len(values) - 1)]


def test_one_cut_serves_all_soft_masks(tmp_path):
    sliver = np.pad(np.uint8([[40]]), 3)
    loaded = load(read(masks_in(tmp_path, soft_disc(), sliver, bands(0, 1)), binary=True, ignore_label=None))
    assert loaded.each("mask") == [(soft_disc() >= 128).tolist(), np.zeros((7, 7)).tolist()]
    assert "2.png: its foreground has the values [1]" in loaded.problems[0]


@pytest.mark.parametrize(
    ("values", "ignore_label", "expected"),
    [
        ([(0, 1, 255), (0, 255)], 255, [[0, 1, -1], [0, -1]]),
        ([(0, 1), (0, 255)], 255, [[0, 1], [0, -1]]),
        ([(0, 128, 255), (0, 255)], 255, [[0, 1, -1], [0, -1]]),
        ([(0, 1), (0, 255)], None, [[0, 1], [0, 1]]),
        ([(0, 128, 255), (0, 255)], 128, [[0, -1, 1], [0, 1]]),
    ],
)
def test_the_ignore_label_means_one_thing_in_a_set(tmp_path, values, ignore_label, expected):
    masks_in(tmp_path, *(bands(*each) for each in values))
    assert labels(read(tmp_path, binary=True, ignore_label=ignore_label)) == expected


@pytest.mark.parametrize(
    ("trained", "yaml", "settings", "other", "expected"),
    [
        (bands(0, 128, 255), None, {}, bands(0, 255), [0, 2]),
        (bands(0, 1, 255), None, {"binary": True}, bands(0, 255), [0, -1]),
        (bands(10, 80), "names: {10: a, 40: b, 80: c}", {}, bands(40, 80), [1, 2]),
        (bands(0, 1, 2, 3), None, {"classes": "abc", "ignore_label": 0}, bands(0, 1), [-1, 0]),
        (
            bands(RED, GREEN),
            "colors: ['#ff0000', '#00FF00']\nignore_color: [0, 0, 0]",
            {},
            bands(GREEN, BLACK),
            [1, -1],
        ),
    ],
)
def test_a_runs_rule_holds_on_other_data(tmp_path, trained, yaml, settings, other, expected):
    run = read(masks_in(tmp_path / "a", trained, yaml=yaml), **settings)
    assert labels(read(masks_in(tmp_path / "b", other), **{**settings, "classes": run.classes}, rules=run.rules)) == [
        expected
    ]


def test_codes_are_matched_to_a_runs_classes_by_name(tmp_path):
    masks_in(tmp_path, bands(10, 80, 255), yaml="names: {80: water, 10: trees, 255: no data}")
    source = read(tmp_path, classes=("water", "trees"))
    assert (labels(source), source.class_ids) == ([[1, 0, -1]], [80, 10])


def test_several_colours_may_have_no_label(tmp_path):
    yaml = "colors: [[255, 0, 0], [0, 255, 0]]\nignore_color: [[9, 9, 9], [0, 0, 0]]"
    assert labels(read(masks_in(tmp_path, bands(RED, (9, 9, 9), GREEN, BLACK), yaml=yaml))) == [[0, -1, 1, -1]]


def test_records_have_one_rule_too(tmp_path):
    rows = [
        {"image/encoded": flat(0, 10, 12), "image/segmentation/class/encoded": encode(bands(0, value))}
        for value in (128, 255)
    ]
    assert labels(read(write_records(tmp_path / "train.tfrecord", rows))) == [[0, 1], [0, 2]]


class Written(kinds.Writer):
    def __init__(self, source):
        self.classes, self.class_ids = source.classes, source.class_ids

    json_rows = csv_row = None

    def file(self, suffix, content):
        self.picture = Image.open(io.BytesIO(content))


@pytest.mark.parametrize("seed", range(6))
def test_a_perfect_prediction_is_written_as_the_users_own_mask(tmp_path, seed):
    random = np.random.default_rng(seed)
    picked = random.integers(0, 4, (9, 7))
    if in_color := seed % 3 == 0:
        meanings = random.integers(0, 256, (4, 3)).astype(np.uint8)
        yaml = f"names: [a, b, c, d]\ncolors: {meanings.tolist()}"
    else:
        meanings = random.choice([250, 3000][seed % 2], 4, replace=False).astype(np.uint16)
        yaml = f"names: {dict(zip(meanings.tolist(), 'abcd', strict=True))}"
    source = read(masks_in(tmp_path, meanings[picked], yaml=yaml))
    example = load(source).examples[0]
    assert np.array_equal(np.array(source.classes)[example["mask"]], np.array(list("abcd"))[picked])
    kinds.Mask().write(written := Written(source), {"mask": example["mask"]})
    assert np.array_equal(written.picture.convert("RGB") if in_color else written.picture, meanings[picked])


def stack(pages):
    first, *rest = map(Image.fromarray, pages)
    return encode(first, "TIFF", save_all=True, append_images=rest, compression="tiff_lzw")


def test_each_page_of_a_stack_is_an_example(tmp_path, monkeypatch):
    photos = [np.full((12, 10), level, np.uint8) for level in range(3)]
    write(tmp_path / "images/a.tif", stack([*photos, photos[0][:4, :4]]))
    write(tmp_path / "masks/a.tif", stack([bands(0, level) for level in (0, 128, 255)]))
    assert load(read(tmp_path)).levels == [0, 1, 2] and labels(read(tmp_path)) == [[0, 0], [0, 1], [0, 2]]
    assert load(read(tmp_path, rules=rules_of_format(1))).levels == [0]
    write(tmp_path / "masks/a.tif", stack([bands(0, 1)]))
    assert "has 3 pages, but its mask" in load(read(tmp_path)).problems[0]
    monkeypatch.setattr(masks, "MAX_PAGES", 2)
    assert "limit of 2 pages" in load(read(tmp_path)).problems[0]


def test_names_and_folders_in_a_data_yaml_are_as_typed(tmp_path):
    write(tmp_path / "images/1.10/a.png", flat(0, 10, 6))
    write(tmp_path / "masks/1.10/a.png", encode(bands(1)))
    write(tmp_path / "data.yaml", "train: images/1.10\nnames: [1.1, 1.20, 2.10, 1e3, 1_000, true, +1]")
    assert read(tmp_path).classes == ("1.1", "1.20", "2.10", "1e3", "1_000", "true", "+1")


@pytest.mark.parametrize(
    "line",
    [r'train: "D:\work\images"', r'train: "D:\new\train"', r'train: "C:\Users\me"', 'path: "D:\\temp"\ntrain: x'],
)
def test_a_windows_path_in_double_quotes_is_explained(tmp_path, line):
    with pytest.raises(UserError, match=r"data\.yaml.*single quotes, or with forward slashes"):
        read(write(tmp_path / "data.yaml", line))
