"""Groups of examples, against the way in which the pictures were made."""

import hashlib
import itertools
import uuid

import cv2
import numpy as np
import pytest
from hypothesis import given as for_any
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from official_ext.data.images import likeness
from official_ext.data.readers import demo
from official_ext.data.splits import naming
from official_ext.data.splits.groups import find_groups


def photograph(seed, height=96, width=128):
    random = np.random.default_rng(seed)
    shapes = [(height // cell, width // cell, 3) for cell in (24, 10, 5)]
    layers = [cv2.resize(random.normal(size=each), (width, height), interpolation=cv2.INTER_CUBIC) for each in shapes]
    return np.clip(110 + 25 * sum(layers), 0, 255).astype(np.uint8)


def saved(image):
    data = cv2.imencode(".jpg", np.ascontiguousarray(image), [cv2.IMWRITE_JPEG_QUALITY, 50])[1]
    return cv2.imdecode(data, cv2.IMREAD_COLOR)


def rotated(image, degrees):
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    return cv2.warpAffine(np.ascontiguousarray(image), matrix, (width, height))


def noisy(image, seed=0, sigma=8):
    return np.clip(image + np.random.default_rng(seed).normal(0, sigma, image.shape), 0, 255).astype(np.uint8)


CHANGES = {
    "saved again": saved,
    "resized": lambda image: cv2.resize(image, (70, 70), interpolation=cv2.INTER_AREA),
    "mirrored": lambda image: image[:, ::-1],
    "turned": np.rot90,
    "rotated": lambda image: rotated(image, 14),
    "cropped": lambda image: image[20:, :-30],
    "brighter": lambda image: cv2.convertScaleAbs(image, alpha=1.3, beta=10),
    "noisy": noisy,
    "grey": lambda image: cv2.cvtColor(image, cv2.COLOR_RGB2GRAY),
    "letterboxed": lambda image: np.pad(image, ((16, 16), (0, 0), (0, 0)), constant_values=114),
    "16 bits": lambda image: image.astype(np.uint16) * 200,
    "all at once": lambda image: saved(noisy(rotated(image[5:-10, -8:12:-1], -9) * 0.8)),
}


def signatures(images):
    return np.stack([likeness.signature(image) for image in images])


def grouped(images, names=None, given=None, classes=None):
    identities = [hashlib.sha256(image.tobytes()).hexdigest() for image in images]
    names = names or [f"{identity}x.jpg" for identity in identities]
    return find_groups(names, identities, signatures(images), given or [""] * len(images), classes)


def by_names(names, classes=None):
    """With blank pictures, so that only the names speak."""
    blank = np.zeros((len(names), likeness.SIZE), np.uint8)
    return find_groups(names, range(len(names)), blank, [""] * len(names), classes).numbers.tolist()


def clip(count, seed=0):
    """A fixed camera, and two things that cross its view."""
    background, things = photograph(seed), photograph(seed + 1000, 24, 48) // 2
    for time in range(count):
        frame, x = background.copy(), 100 * time // count
        frame[10:34, x : x + 24], frame[55:79, 100 - x : 124 - x] = things[:, :24], things[:, 24:] + 120
        yield noisy(frame, time, 2)


def belt(count):
    for seed in range(count):
        image = photograph(999)
        image[30:66, 46:82] = photograph(seed, 36, 36)
        yield noisy(image, seed, 2)


def radiographs(count):
    """One anatomy, bent and textured in its own way for each."""
    y, x = np.mgrid[:96, :128].astype(np.float32)
    for seed in range(count):
        bend = cv2.resize(np.random.default_rng(seed).normal(0, 3, (5, 5, 2)).astype(np.float32), (128, 96))
        body = cv2.remap(
            photograph(999), x + bend[..., 0], y + bend[..., 1], cv2.INTER_LINEAR, None, cv2.BORDER_REFLECT
        )
        yield cv2.addWeighted(body, 0.7, photograph(seed), 0.3, 0)


def circles(count):
    """None is another's mirror image."""
    places = [(x, y) for x in range(14, 31, 2) for y in range(14, x + 1, 2)]
    for centre in np.random.default_rng(0).permutation(places)[:count].tolist():
        yield cv2.circle(np.zeros((64, 64, 3), np.uint8), centre, 12, (200, 0, 0), -1)


def shapes(count):
    return (demo._classified(demo.SHAPES, np.random.default_rng(seed))["image"] for seed in range(count))


def test_each_kind_of_copy_joins_its_original_and_no_other_picture():
    originals = [photograph(seed) for seed in range(3 * len(CHANGES))]
    copies = [change(image) for image, change in zip(originals, itertools.cycle(CHANGES.values()))]
    groups = grouped(originals + copies)
    assert groups.numbers.tolist() == 2 * list(range(len(originals)))
    assert len(groups.notes) == 1 and groups.notes[0].startswith("72 images are in 36 groups as copies")
    assert likeness.matches(signatures(copies), signatures(originals)).tolist() == [[at, at] for at in range(36)]


def test_many_copies_of_one_picture_stay_together():
    copies = [change(photograph(seed)) for seed in range(6) for change in CHANGES.values()]
    assert grouped(copies).numbers.tolist() == np.repeat(range(6), len(CHANGES)).tolist()
    found = likeness.matches(signatures(map(photograph, range(12))), signatures(copies))
    assert {(own, other // len(CHANGES)) for own, other in found.tolist()} == {(seed, seed) for seed in range(6)}


@pytest.mark.parametrize("make", [belt, radiographs, circles, shapes])
def test_look_alikes_stay_apart(make):
    images = list(make(40))
    groups = grouped(images, [f"part_{index:03}.png" for index in range(40)])
    assert groups.numbers.tolist() == list(range(40)) and not groups.notes
    assert not len(likeness.matches(signatures(images[::4]), signatures(images[1::2])))


def test_a_copy_is_found_among_look_alikes():
    images = list(belt(30))
    assert grouped([*images, saved(images[7][:, ::-1])]).numbers.tolist() == [*range(30), 7]


def test_blank_images_join_only_if_identical():
    images = [np.full((40, 40, 3), level, np.uint8) for level in (0, 9, 200, 9)] + [np.full((5, 5, 13), np.nan)]
    assert grouped(images).numbers.tolist() == [0, 1, 2, 1, 3]
    assert likeness.matches(signatures(images), signatures(images)).shape == (0, 2)
    assert likeness.matches(signatures(images)[:0], signatures(images)).shape == (0, 2)


def test_a_raster_is_recognised_in_spite_of_missing_pixels():
    raster = np.tile(photograph(0), 4).astype(np.float32) * 30
    holed = raster.copy()
    holed[:30, :20], holed[60:70, 90:100, 3] = np.nan, np.finfo(np.float32).min
    assert likeness.matches(signatures([holed]), signatures([photograph(1), raster])).tolist() == [[0, 1]]


@settings(max_examples=60, deadline=None, derandomize=True)
@for_any(
    arrays.arrays(
        st.sampled_from([np.uint8, np.int16, np.float16, np.float32, np.float64, bool]),
        arrays.array_shapes(min_dims=2, max_dims=3, max_side=9),
    )
)
def test_any_array_has_a_signature_that_can_be_compared(image):
    own = likeness.signature(image)
    assert own.shape == (likeness.SIZE,) and own.dtype == np.uint8
    assert likeness.matches(own[None], own[None]).tolist() in ([], [[0, 0]])


@pytest.mark.parametrize(
    "habit",
    [
        ["IMG_{}_jpg.rf.0a1b2c3d4e5f.jpg", "IMG_{}_jpg.rf.1a1b2c3d4e5f.jpg", "IMG_{}_jpg.rf.2a1b2c3d4e5f.jpg"],
        ["black_rot_{}_png.rf.0a1b2c3d.jpg", "black_rot_{}_png.rf.1a1b2c3d.jpg", "black_rot_{}_png.rf.2a1b2c3d.jpg"],
        ["cat.{}.jpg", "cat.{}_aug1.jpg", "cat.{}_aug_2.png", "cat.{}_hflip_rot90.jpg", "aug_3_cat.{}.jpg"],
        ["image ({}).jpg", "image ({}) - Copy.jpg", "image ({}) - Copy (2).jpg", "Copy of image ({}).jpg"],
        [f"cats_original_{{}}.jpg_{uuid.UUID(int=index)}.jpg" for index in range(3)],
        ["clip{}_mp4-0_jpg.rf.0a1b2c3d.jpg", "clip{}_mp4-12_jpg.rf.1a1b2c3d.jpg"],
        ["task{}/frame_000000.PNG", "task{}/frame_000025.PNG"],
        ["left/cam{}_frame7.jpg", "right/cam{}_frame9.jpg"],
        ["video{}_0001.jpg", "video{}_0002.jpg"],
        ["scene{}_r0_c0.tif", "scene{}_r3_c4.tif"],
        ["P{}__1024__0___0.png", "P{}__1024__824___0.png"],
        ["slide{}_patch_1.png", "slide{}_patch_17.png"],
        ["a_{}_0_0.png", "a_{}_0_256.png", "a_{}_256_0.png", "a_{}_256_256.png"],
        ["a_{}_0_0_512_512.png", "a_{}_410_0_922_512.png", "a_{}_0_410_512_922.png"],
    ],
    ids=lambda habit: habit[1],
)
def test_the_names_that_tools_write_make_groups(habit):
    names = [f"data/{each.format(number)}" for number in range(12) for each in habit]
    assert by_names(names) == np.repeat(range(12), len(habit)).tolist()


@pytest.mark.parametrize(
    "habit",
    [
        "Abyssinian_{n}.jpg",
        "IMG_{n:04}.JPG",
        "cat.{n}.jpg",
        "image ({n}).jpg",
        "class{tens}/{ones}.png",
        "breed{tens}_{ones}.jpg",
        "2024_{tens}_{ones}.jpg",
        "{letter}/black_rot_{ones}.jpg",
        "{letter}/floor_tile_{ones}.jpg",
        "{letter}/image_jpg.rf.{n:032}.jpg",
        "{letter}/{ones}_jpg.rf.{n:032}.jpg",
        "{half:04}_jpg.rf.{n:032}.jpg",
        "{mostly_n}_jpg.rf.{n:032}.jpg",
    ],
)
def test_ordinary_numbering_makes_none(habit):
    parts = [
        {"tens": n // 6, "ones": n % 6, "letter": "abcdefghij"[n // 6], "half": n // 2, "mostly_n": max(n, 3)}
        for n in range(36)
    ]
    names = [habit.format(n=n, **each) for n, each in enumerate(parts)]
    assert grouped(list(map(photograph, range(36))), names).numbers.tolist() == list(range(36))


@settings(max_examples=50, deadline=None, derandomize=True)
@for_any(st.lists(st.lists(st.sampled_from([*"a/_-. ()017²٣\n", "frame", "aug", ".rf.abcdef", "r", "c"])).map("".join)))
def test_any_names_can_be_read(names):
    assert len(by_names(names)) == len(names) and all(naming.parse(name).stem in name for name in names)


def test_a_counter_marks_a_copy_where_the_pictures_mostly_confirm_it():
    images = [each for seed in range(10) for each in (photograph(seed), saved(photograph(seed)))]
    images[-1] = images[-1][:40, :40]
    names = [f"{letter}{end}.jpg" for letter in "abcdefghij" for end in ("", " (1)")]
    assert grouped(images, names).numbers.tolist() == np.repeat(range(10), 2).tolist()
    assert grouped(images).numbers[-2:].tolist() == [9, 10]


def test_rows_and_columns_are_patches_if_their_edges_meet():
    scenes = [cv2.resize(photograph(seed, 48, 48), (96, 96)) for seed in range(6)]
    cells = list(itertools.product(range(6), range(3), range(3)))
    patches = [scenes[n][32 * row : 32 * row + 32, 32 * column : 32 * column + 32] for n, row, column in cells]
    groups = grouped(patches, ["area{}_{}_{}.png".format(*cell) for cell in cells])
    assert groups.numbers.tolist() == [n for n, _, _ in cells] and "patches of one scene" in groups.notes[0]


def test_one_large_scene_is_cut_into_blocks():
    cells = np.array(list(itertools.product(range(16), repeat=2)))
    assert by_names([f"map_r{row}_c{column}.tif" for row, column in cells]) == (cells // 4 @ (4, 1)).tolist()


@pytest.mark.parametrize("name", ["walk_mp4-{}_jpg.rf.0a1b2c3d.jpg", "out{:04}.png", None])
def test_one_video_is_cut_into_long_stretches(name):
    order = np.random.default_rng(0).permutation(80)
    frames = list(clip(80))
    groups = grouped([frames[time] for time in order], name and [name.format(time) for time in order])
    in_time = groups.numbers[np.argsort(order)]
    assert np.bincount(in_time).tolist() == [8] * 10 and np.count_nonzero(np.diff(in_time)) == 9
    assert "stretches of time" in groups.notes[0]


def test_short_clips_whose_names_give_no_hint_are_a_group_each():
    frames = [frame for seed in range(6) for frame in itertools.islice(clip(24, seed), 10)]
    assert grouped(frames).numbers.tolist() == np.repeat(range(6), 10).tolist()


def test_a_video_is_cut_if_it_is_most_of_its_class():
    names = [f"sign{number}/frame_{time}.jpg" for number in range(8) for time in range(64)]
    assert len(set(by_names(names))) == 8
    assert by_names(names, [name[:5] for name in names]) == np.repeat(range(8 * 16), 4).tolist()


def test_added_files_regroup_no_others():
    names = [f"frame_{time}.jpg" for time in range(300, 1000)]
    more = [f"frame_{time}.jpg" for time in (*range(250, 300), *range(1000, 1200))] + [f"{n}.jpg" for n in range(500)]
    assert by_names(names + more)[:700] == by_names(names)
    images = [change(photograph(seed)) for seed in range(12) for change in (saved, np.fliplr)]
    assert grouped([*images, *map(photograph, range(12, 60))]).numbers[:24].tolist() == grouped(images).numbers.tolist()


def test_likeness_does_not_chain_the_set():
    wide = photograph(0, 96, 600)
    views = [wide[:, left : left + 128] for left in range(0, 460, 20)]
    assert len(likeness.matches(signatures(views[:1]), signatures(views[1:2])))
    assert np.bincount(grouped(views).numbers).max() <= 8


def test_given_groups_are_joined_only_by_identical_content():
    images = [photograph(0), saved(photograph(0)), photograph(1), photograph(2), photograph(2), np.rot90(photograph(1))]
    groups = grouped(images, given=["ann", "bo", "bo", "cy", "di", ""])
    assert groups.numbers.tolist() == [0, 1, 1, 2, 2, 1] and len(groups.notes) == 3
    assert grouped(images, given=["ann"] * 6).numbers.tolist() == [0, 0, 1, 2, 2, 1]
