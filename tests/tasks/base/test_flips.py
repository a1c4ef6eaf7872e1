"""Flips and turns that would change what a label means."""

import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext import UserError, kinds
from official_ext.config import auto
from official_ext.data.augment import mirror_names, mosaic
from official_ext.data.augment.operations import LabelSwaps
from official_ext.data.sampling import Draw
from official_ext.tasks.classification.task import ClassificationTask
from official_ext.tasks.detection.config import BoxAugmentationConfig
from official_ext.training import auto_settings, models
from tests import tiny

SIDE = 48
ARROW = np.array([(-1, -0.2), (0.2, -0.2), (0.2, -0.7), (1, 0), (0.2, 0.7), (0.2, 0.2), (-1, 0.2)])
SIX = np.array([(-0.6, -1), (-0.2, -1), (-0.2, 0), (0.7, 0), (0.7, 1), (-0.6, 1)])
SHAPES = {
    "right": ARROW,
    "left": ARROW * (-1, 1),
    "down": ARROW[:, ::-1],
    "square": np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * 0.8,
    "six": SIX,
    "nine": -SIX,
}


@pytest.mark.quick
@pytest.mark.parametrize(
    "pair",
    [
        ("left_lung", "right_lung"),
        ("LungLeft", "lung RIGHT"),
        ("lefthand", "righthand"),
        ("bright_left", "bright_right"),
        ("L", "R"),
        ("LEye", "REye"),
        ("paw1_l", "paw1_r"),
        ("wheel_FL", "wheel_FR"),
        ("left_to_right", "right_to_left"),
        ("linke Niere", "rechte Niere"),
        ("poumon_gauche", "poumon_droit"),
        ("mano izquierda", "mano derecha"),
        ("Vänster", "Höger"),
        ("левое лёгкое", "правое лёгкое"),
        ("左肺", "右肺"),
    ],
)
def test_names_are_paired(pair):
    assert mirror_names.mirror_pairs(["background", pair[1], "heart", pair[0]]) == ([(1, 3)], [])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("classes", "lone"),
    [
        (["bright", "copyright", "upright", "leftover", "cleft", "right whale", "lock", "rock", "links", "size_l"], []),
        (["stop", "turn_left"], [1]),
        (["keepright", "stop"], [0]),
        (["S", "M", "L", "R"], [2, 3]),
        (["east_slope", "west_slope"], [0, 1]),
        (["left", "Left", "right"], [0, 1, 2]),
    ],
)
def test_names_that_have_no_pair(classes, lone):
    assert mirror_names.mirror_pairs(classes) == ([], lone)


@pytest.mark.quick
def test_the_other_mirrors_have_words_of_their_own():
    classes = ["upper_lip", "LowerLip", "Clockwise", "counter-clockwise", "cup"]
    assert mirror_names.mirror_pairs(classes) == ([], [])
    assert mirror_names.mirror_pairs(classes, mirror_names.UP_DOWN) == ([(0, 1)], [])
    assert mirror_names.mirror_pairs(classes, mirror_names.CLOCKWISE) == ([(2, 3)], [])


@pytest.mark.quick
def test_swaps_follow_each_kind_of_label_and_a_turn_keeps_handedness():
    example = {"label": np.array(1), "labels": np.array([0, 1, 0, 1], bool), "mask": np.array([[-1, 1, 2, 3]], "i2")}
    swapped = LabelSwaps(horizontal=((1, 2),)).apply(example, kinds.Flip(horizontal=True))
    assert [each.tolist() for each in swapped.values()] == [2, [False, False, True, True], [[-1, 2, 1, 3]]]
    for number in range(8):
        flip = kinds.Flip(*(bool(number & bit) for bit in (1, 2, 4)))
        assert LabelSwaps(((1, 2),), ((2, 1),)).apply(example, flip)["label"] == 1 + flip.mirrors


def test_each_image_of_a_mosaic_swaps_its_own_boxes():
    image = np.zeros((32, 32, 3), np.uint8)
    image[:, :16] = 255  # Class 0 is bright on its left.
    example = {
        "image": image,
        "boxes": np.array([[0, 0, 1, 1.0]]),
        "classes": np.array([0]),
        "is_crowd": np.zeros(1, bool),
    }
    changes = {"mosaic": 1.0, "scale": [0.2, 0.2], "shift": 0.0, "min_visibility": 0.99}
    settings, seen = BoxAugmentationConfig(changes), set()
    for seed in range(8):
        draw = Draw(np.random.default_rng(seed), 0.0, [example])
        view = mosaic.augment(example, (96, 96), settings, draw, LabelSwaps(((0, 1),)))
        for (top, left, bottom, _), label in zip((view["boxes"] * 96).astype(int), view["classes"], strict=True):
            assert (view["image"][(top + bottom) // 2, left + 3, 0] < 128) == label
        seen.add(len(set(view["classes"].tolist())))
    assert 2 in seen


def noise(rng):
    return rng.normal(rng.uniform(40, 90), 12, (SIDE, SIDE, 3)).clip(0, 255).astype(np.uint8)


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def draw_shape(image, shape, rng):
    radius = rng.uniform(9, 14)
    points = (SHAPES[shape] * radius + rng.uniform(radius, SIDE - radius, 2)).astype(np.int32)
    cv2.fillPoly(image, [points], rng.integers(140, 256, 3).tolist())
    return points


def examples(count=24):
    rng = np.random.default_rng(0)
    return ((split, number, rng) for split, size in (("train", count), ("val", 2)) for number in range(size))


def class_folders(folder, shapes):
    for split, number, rng in examples():
        for name, shape in shapes.items():
            draw_shape(image := noise(rng), shape, rng)
            save(folder / split / name / f"{name}{number}.png", image)
    return {"task.data.path": str(folder)}


def box_files(folder, shapes):
    for split, number, rng in examples():
        for label, shape in enumerate(shapes.values()):
            points = draw_shape(image := noise(rng), shape, rng)
            save(folder / "images" / split / f"{label}_{number}.png", image)
            (folder / "labels" / split).mkdir(parents=True, exist_ok=True)
            row = [label, *(points.min(0) + points.max(0) + 1) / 2 / SIDE, *(np.ptp(points, axis=0) + 1) / SIDE]
            (folder / "labels" / split / f"{label}_{number}.txt").write_text(" ".join(map(str, row)))
    return {"task.data.path": str(folder), "task.data.classes": list(shapes)}


def lungs(folder, classes, is_upright=False, colours=(200, 200)):
    for split, number, rng in examples():
        image, mask, (x, y) = noise(rng), np.zeros((SIDE, SIDE), np.uint8), rng.integers(17, 32, 2).tolist()
        for label, offset in ((1, -9), (2, 9)):
            cv2.circle(mask, (x, y + offset) if is_upright else (x + offset, y), int(rng.integers(4, 8)), label, -1)
            image[mask == label] = colours[label - 1]
        save(folder / "images" / split / f"{number}.png", image)
        save(folder / "masks" / split / f"{number}.png", mask)
    return {"task.data.path": str(folder), "task.data.classes": ["background", *classes]}


def config_of(experiment, data, **changes):
    return official_ext.load_config(experiment, params_override={**tiny.settings(experiment, **changes), **data})


def chosen(experiment, data, **changes):
    values = auto_settings.for_new_run(config_of(experiment, data, **changes))
    return {key.rpartition(".")[2]: value for key, value in values.items() if key in auto.ORIENTATION}


LEFT_OUT = {"flip_horizontal": False}


@pytest.mark.parametrize(("experiment", "write"), [("vgg16_custom", class_folders), ("yolo_custom", box_files)])
@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"a": "left", "b": "right", "c": "square"}, LEFT_OUT),
        ({"a": "left", "b": "down", "c": "square"}, {}),
        ({"go_left": "left", "go_right": "right"}, {"swap_horizontal": [["go_left", "go_right"]]}),
        ({"left_atrium": "square", "right_atrium": "down"}, LEFT_OUT),
        ({"stop": "square", "turn_left": "left"}, LEFT_OUT),
    ],
)
def test_classes_and_boxes(experiment, write, shapes, expected, tmp_path):
    assert chosen(experiment, write(tmp_path, shapes)) == expected


def test_turns_and_both_flips_together(tmp_path):
    keys = {"task__auto__keys": [], "task__augmentation": {"flip_vertical": True, "quarter_turns": True}}
    config = config_of("vgg16_custom", class_folders(tmp_path, {"a": "six", "b": "nine"}), **keys)
    config.task.auto.keys = list(auto.ORIENTATION[:-1])
    turned = auto_settings.settled(config).task.augmentation
    assert not turned.quarter_turns and not (turned.flip_horizontal and turned.flip_vertical)


@pytest.mark.parametrize(
    ("classes", "options", "expected"),
    [
        (["a", "b"], {}, {**LEFT_OUT, "upright_views": None}),
        (["a", "b"], {"is_upright": True}, {"upright_views": None}),
        (["lung_L", "lung_R"], {}, {"swap_horizontal": [["lung_L", "lung_R"]], "upright_views": None}),
        (["lung_L", "lung_R"], {"colours": (130, 250)}, {**LEFT_OUT, "upright_views": None}),
    ],
)
def test_masks(classes, options, expected, tmp_path):
    assert chosen("segment", lungs(tmp_path, classes, **options), task__feature_cache__views=3) == expected


def test_the_swapped_pair_stays_on_its_side(tmp_path):
    task = models.make_task(auto_settings.settled(config_of("icnet_custom", lungs(tmp_path, ["left", "right"]))))
    example = task.dataset["train"][0]
    example["image"][:, :, 0] = np.arange(SIDE) * 5  # It shows a flip.
    flipped = set()
    for seed in range(12):
        view = task.augment(example, Draw(np.random.default_rng(seed), 0.0, None))
        left, right = (np.argwhere(view["mask"] == label) for label in (1, 2))
        assert left[:, 1].mean() < right[:, 1].mean()
        flipped.add(view["image"][(*left.T, 0)].mean() > view["image"][(*right.T, 0)].mean())
    assert flipped == {False, True}


def test_what_the_user_gave_wins(tmp_path, capsys):
    data = class_folders(tmp_path, {"1": "left", "2": "right"})
    assert chosen("vgg16_custom", data, task__augmentation__flip_horizontal=True) == {}
    assert "flip_horizontal is on as you set it" in capsys.readouterr().err
    assert chosen("vgg16_custom", data, task__augmentation__swap_horizontal=[[1, 2]]) == {}
    with pytest.raises(UserError, match="swap_horizontal: the data has no class '3'"):
        chosen("vgg16_custom", data, task__augmentation__swap_horizontal=[[1, 3]])


def test_a_task_with_its_own_augment_is_not_given_swaps(tmp_path, monkeypatch):
    monkeypatch.setattr(ClassificationTask, "augment", lambda self, example, draw: example, raising=False)
    assert chosen("vgg16_custom", class_folders(tmp_path, {"left": "left", "right": "right"})) == LEFT_OUT


@pytest.mark.slow
def test_check_says_the_choice_and_a_run_keeps_it(tmp_path):
    data = class_folders(tmp_path / "data", {"a": "left", "b": "right"})
    found = official_ext.check("vgg16_custom", params_override=data)
    assert any("flip_horizontal=false: 'a' and 'b' differ" in each for each in found.warnings)
    for steps in (1, 2):
        tiny.train(
            "vgg16_custom", tmp_path / "run", {"mode": "train"}, trainer__train_steps=steps, **data, **tiny.EAGER
        )
    assert json.loads((tmp_path / "run/metadata.json").read_text())["chosen"] == {auto.FLIP_HORIZONTAL: False}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "name"),
    [
        ("detect", "aquarium"),
        ("detect", "bccd"),
        ("segment", "oxford_pet"),
        ("segment", "dubai"),
        ("icnet_binary", "roads"),
        ("classify", "flowers"),
    ],
)
def test_real_data_keeps_its_flips(experiment, name, shared_data):
    config = official_ext.load_config(experiment, data=shared_data / name)
    assert not auto_settings.for_new_run(config).keys() & set(auto.ORIENTATION)


@pytest.mark.slow
def test_the_sides_of_cars_are_found_with_their_names_and_without(shared_data, tmp_path):
    def choose(folder):
        return auto_settings.for_new_run(official_ext.load_config("yolo_custom", data=folder))

    assert len(choose(shared_data / "car_parts")[auto.SWAP_HORIZONTAL]) == 5
    for path in shutil.copytree(shared_data / "car_parts", tmp_path / "cars", copy_function=shutil.copyfile).rglob(
        "*.json"
    ):
        path.write_text(path.read_text().replace("left", "one").replace("right", "two"))
    assert choose(tmp_path / "cars")[auto.FLIP_HORIZONTAL] is False


def test_a_streamed_split(tmp_path):
    data = class_folders(tmp_path, {"a": "left", "b": "right"})
    assert chosen("vgg16_custom", data, task__train_data__stream=True) == LEFT_OUT


def test_several_labels_an_image(tmp_path):
    rows = ["image,labels"]
    for number, (_, _, rng) in enumerate(examples(60)):
        draw_shape(image := noise(rng), ("left", "right")[number % 2], rng)
        save(tmp_path / "images" / f"{number}.png", image)
        rows.append(f"{number}.png,{'ab'[number % 2]}{';c' * (number % 3 == 0)}")
    (tmp_path / "train.csv").write_text("\n".join(rows))
    assert chosen("vgg16_custom", {"task.data.path": str(tmp_path)}, task__multi_label=True) == LEFT_OUT
