import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from lxml import etree
from PIL import Image
from pycocotools import mask as coco_masks

import official_ext
from official_ext import kinds
from official_ext.cli import dispatch
from official_ext.common.manifest import MANIFEST
from official_ext.data import readers
from official_ext.data.readers import label_studio, writers, yolo
from official_ext.data.readers.parsers import shapes
from official_ext.inference import prelabels
from tests import tiny
from tests.data.readers.writers import at, load, read_boxes, read_masks
from tests.serving import helpers
from tests.serving.helpers import blocks, model_of, save

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # pycocotools'

FORMATS = ("coco", "yolo", "voc", "label_studio")
CLASSES = ["zèbre & <co>", "never", "10", "an ant"]  # Not sorted, and one is predicted nowhere.
BOXES = np.float32([[0.1, 0.2, 0.5, 0.7], [0.25, 0, 1, 0.5], [0.3, 0.3, 0.3, 0.6], [0, 0, 1, 1], [0, 0, 0, 0]])


def detect(images):
    """The second box scores an image's first value. The third has no area, the fourth is faint, the last is padding."""
    scores = [[0.99, image[0, 0, 0] / 255, 0.98, 0.01, 0] for image in images]
    same = {"detection_boxes": BOXES, "detection_classes": np.int32([3, 0, 2, 2, 0]), "num_detections": np.int32(4)}
    return {"detection_scores": np.float32(scores), **{name: np.stack([x] * len(images)) for name, x in same.items()}}


def segment(images):
    logits = np.insert(images / 20, 1, -9, axis=3)
    return {"logits": logits, "mask": logits.argmax(axis=3)}


def classify(images):
    return {"probs": np.insert(helpers.mean_color(images)["probs"], 1, 0, axis=1)}


def tag(images):
    probs = np.insert(images[:, 0, 0] / 255, 1, 0, axis=1)
    return {"probs": probs, "labels": (probs > 0.5).astype(np.int32)}


DETECTOR, CLASSIFIER = model_of(detect, CLASSES), model_of(classify, CLASSES)
TAGGER = model_of(tag, CLASSES, output_kinds=[{"kind": "multi_label", "settings": {}}])


def flat(path, color, size=(30, 50)):
    return save(path, np.full((*size, 3), color, np.uint8))


def read_back(source):
    """By the image's name."""
    loaded = load(source)
    assert not loaded.problems and not source.left_out and list(source.splits) == ["train"]
    names = [Path(item.name).name for item in source.splits["train"].items()]
    return dict(zip(names, loaded.examples, strict=True))


def ranking(folder):
    with open(folder / "uncertainty.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("form", FORMATS)
def test_boxes_read_back_the_same_whatever_the_names_and_orientation(form, tmp_path):
    flat(tmp_path / "in/x/a.png", 255), flat(tmp_path / "in/y/a.png", 128), flat(tmp_path / "in/classes.bmp", 0)
    flat(tmp_path / "in/#1 é+50%\n.png", 200)
    turned = Image.fromarray(np.vstack([np.full((16, 48, 3), level, np.uint8) for level in (0, 230)]))
    (tmp_path / "in/turned.jpg").write_bytes(helpers.encoded(turned, "JPEG", orientation=6))
    result = official_ext.predict(DETECTOR, tmp_path / "in", tmp_path / "out", labels=form)
    source = read_boxes(at(tmp_path / "out"))
    assert (source.format, list(source.classes)) == (form, CLASSES)
    found = read_back(source)
    order = ["y_a.png", "_1 é+50%_-2.png", "turned.jpg", "x_a.png", "classes-2.png"]
    assert found.keys() == set(order)
    for name, example in found.items():
        count = 1 if name == "classes-2.png" else 2
        np.testing.assert_allclose(example["boxes"], BOXES[:count], atol=1e-4)
        assert example["classes"].tolist() == [3, 0][:count] and not example["is_crowd"].any()
    paths = [row["file_name"] for row in ranking(tmp_path / "out")]
    assert paths == list(result.least_certain) and [Path(path).name for path in paths][:3] == order[:3]
    assert (tmp_path / "out" / paths[0]).read_bytes() == (tmp_path / "in/y/a.png").read_bytes()
    with Image.open(tmp_path / "out" / paths[2]) as upright:
        assert not upright.getexif() and np.abs(np.rot90(turned, -1).astype(int) - upright).max() < 5
    listing = {"coco": "annotations/instances_train.json", "yolo": "train.txt", "voc": "ImageSets/Main/train.txt"}
    text = (tmp_path / "out" / listing.get(form, "tasks.json")).read_text()
    assert text.index("y_a") < text.index("turned") < text.index("x_a")


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("classes", [CLASSES, ["pet", "never", "background", "border"]], ids=["covered", "background"])
def test_masks_read_back_pixel_for_pixel(form, classes, tmp_path):
    ringed = np.zeros((21, 17, 3), np.uint8)
    for depth in range(6):
        ringed[depth : 21 - depth, depth : 17 - depth] = np.eye(3)[depth % 3] * 255
    images = {"ringed.png": ringed, "smooth.png": blocks(40, 55), "faint.png": blocks(9, 9) // 64}
    for name, image in images.items():
        save(tmp_path / "in" / name, image)
    official_ext.predict(model_of(segment, classes), tmp_path / "in", tmp_path / "out", labels=form)
    expected = {name: segment(image[None])["mask"][0] for name, image in images.items()}
    for given in (None, classes):
        source = read_masks(at(tmp_path / "out", classes=given))
        assert list(source.classes) == classes
        np.testing.assert_equal({name: example["mask"] for name, example in read_back(source).items()}, expected)
    assert [row["input"] for row in ranking(tmp_path / "out")] == ["faint.png", "smooth.png", "ringed.png"]


@pytest.mark.parametrize("most_points", [shapes.MAX_POINTS, 12])
def test_polygons_and_run_lengths_keep_every_pixel(most_points, monkeypatch):
    monkeypatch.setattr(shapes, "MAX_POINTS", most_points)
    rng = np.random.default_rng(0)
    for _ in range(40):
        pixels = rng.random(rng.integers(1, 20, 2)) < rng.uniform(0.3, 1.1)
        rings = yolo.trace_polygons(pixels)
        assert all(4 <= len(ring) <= most_points for ring in rings)
        filled = (coco_masks.decode(coco_masks.frPyObjects([ring.ravel().tolist()], *pixels.shape)) for ring in rings)
        np.testing.assert_array_equal(sum(each[..., 0] for each in filled), pixels)
        runs = {"counts": shapes.encode_runs(pixels.T).tolist(), "size": pixels.shape}
        np.testing.assert_array_equal(coco_masks.decode(coco_masks.frPyObjects(runs, *pixels.shape)), pixels)


def test_a_brush_has_runs_of_any_length():
    for lengths in ([0, 16384, 16385, 7231], [32768, 1, 7231], [40000]):
        pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(200, 200)
        np.testing.assert_array_equal(label_studio.decode_brush(label_studio.encode_brush(pixels), 200, 200), pixels)


@pytest.mark.parametrize(
    ("model", "form", "expected"),
    [
        (CLASSIFIER, "yolo", [3, 0, 2]),
        (CLASSIFIER, "label_studio", [3, 0, 2]),
        (TAGGER, "label_studio", [[0, 0, 0, 1], [1, 0, 1, 0], [0, 0, 0, 0]]),
    ],
)
def test_classes_read_back_the_same(model, form, expected, tmp_path):
    for name, color in zip("abc", [(0, 0, 255), (140, 135, 0), (0, 60, 20)], strict=True):
        flat(tmp_path / f"in/{name}.png", color)
    result = official_ext.predict(model, tmp_path / "in", tmp_path / "out", labels=form)
    (kind,) = model.expected_kinds
    source = readers.read(at(tmp_path / "out"), (kind,))
    (field,) = kind.label_fields
    assert list(source.classes) == CLASSES and [Path(path).stem for path in result.least_certain] == list("bca")
    assert [example[field].tolist() for _, example in sorted(read_back(source).items())] == expected


@pytest.mark.parametrize("form", FORMATS)
def test_check_leaves_no_file_out(form, tmp_path):
    for number in range(4):
        save(tmp_path / f"in/{number}.png", blocks(20, 30, number))
    for experiment, model in (("yolo_custom", DETECTOR), ("icnet_custom", model_of(segment, CLASSES))):
        official_ext.predict(model, tmp_path / "in", tmp_path / experiment, labels=form)
        found = official_ext.check(experiment, data=tmp_path / experiment)
        assert not found.problems and not found.files.left_out


def test_label_studios_config_fits_its_tasks(tmp_path):
    image = flat(tmp_path / "a b.png", (255, 200, 0))
    for number, model in enumerate([DETECTOR, model_of(segment, CLASSES), CLASSIFIER, TAGGER]):
        official_ext.predict(model, image, out := tmp_path / str(number), labels="label_studio")
        shown, control = etree.parse(out / "labeling_config.xml").getroot()
        (task,) = json.loads((out / "tasks.json").read_text())
        assert task["data"] == {shown.get("value")[1:]: "/data/local-files/?d=images/a%20b.png"}
        assert [item.get("value") for item in control] == CLASSES and control.get("toName") == shown.get("name")
        results = task["predictions"][0]["result"]
        wanted = (control.get("name"), shown.get("name"), control.tag.lower())
        assert {(each["from_name"], each["to_name"], each["type"]) for each in results} == {wanted}
        assert (control.get("choice") == "multiple") == (model is TAGGER)


@pytest.mark.parametrize(("own", "written"), [([3, 7, 8, 90], [3, 7, 8, 90]), ([0, 1, 2, 3], [1, 2, 3, 4])])
def test_coco_keeps_the_users_ids_unless_one_is_0(own, written, tmp_path):
    model = model_of(detect, CLASSES, class_ids=own)
    official_ext.predict(model, flat(tmp_path / "a.png", 0), tmp_path / "out", labels="coco")
    document = json.loads((tmp_path / "out/annotations/instances_train.json").read_text())
    assert [each["id"] for each in document["categories"]] == written
    assert [(each["category_id"], each["bbox"]) for each in document["annotations"]] == [(written[3], [10, 3, 25, 12])]


def test_frames_become_images_with_names_of_their_own(tmp_path):
    first, *rest = (Image.new("RGB", (9, 9), (level,) * 3) for level in (255, 0, 128))
    flat(tmp_path / "in/a_000002.png", 200)
    first.save(tmp_path / "in/a.gif", save_all=True, append_images=rest)
    official_ext.predict(DETECTOR, tmp_path / "in", tmp_path / "out", labels="yolo", frame_stride=2)
    assert [(Path(row["file_name"]).name, row["input"], row["frame"]) for row in ranking(tmp_path / "out")] == [
        ("a_000002.png", "a.gif", "2"),
        ("a_000002-2.png", "a_000002.png", ""),
        ("a_000000.png", "a.gif", "0"),
    ]


@pytest.mark.parametrize(
    ("model", "form", "message"),
    [
        (CLASSIFIER, "coco", "coco cannot hold one class an image. Use --labels=label_studio or --labels=yolo"),
        (TAGGER, "yolo", "Use --labels=label_studio"),
        (model_of(classify, ["a", "../b", "c", "d"]), "yolo", "the class name '../b'. Use --labels=label_studio"),
        (model_of(detect, ["a:b", *"cde"]), "voc", "the class name 'a:b'. Use --labels=coco or"),
        (model_of(lambda images: {"depth": images[..., 0]}), "coco", "no boxes, masks or classes"),
        (model_of(segment, raster={}), "coco", "takes rasters"),
        (DETECTOR, "cocoa", "Did you mean 'coco'"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_before_any_work(model, form, message, tmp_path):
    with pytest.raises(official_ext.UserError, match=message):
        official_ext.predict(model, flat(tmp_path / "a.png", 0), tmp_path / "out", labels=form)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("form", "name"),
    [("coco", "annotations/instances_train.json"), ("yolo", "labels/train/b.txt"), ("voc", "Annotations/b.xml")],
)
def test_a_corrected_label_file_is_not_overwritten(form, name, tmp_path):
    flat(tmp_path / "in/a.png", 0), flat(tmp_path / "in/b.png", 0)
    for _ in range(2):
        official_ext.predict(DETECTOR, tmp_path / "in", tmp_path / "out", labels=form)
    (tmp_path / "out" / name).write_text("corrected")
    before = helpers.contents(tmp_path / "out")
    with pytest.raises(official_ext.UserError, match=name):
        official_ext.predict(DETECTOR, tmp_path / "in", tmp_path / "out", labels=form, min_score=0)
    assert helpers.contents(tmp_path / "out") == before


def test_an_image_is_in_one_class_folder_and_stays_where_a_user_moved_it(tmp_path):
    out = tmp_path / "out"
    for color in ((255, 0, 0), (0, 255, 0)):
        official_ext.predict(CLASSIFIER, flat(tmp_path / "a.png", color), out, labels="yolo")
    assert list(out.rglob("*.png")) == [out / "train/10/a.png"]
    shutil.move(out / "train/10", out / "train/never")
    with pytest.raises(official_ext.UserError, match=r"never/a\.png"):
        official_ext.predict(CLASSIFIER, tmp_path / "a.png", out, labels="yolo")
    with helpers.warnings_logged() as warnings:
        official_ext.predict(CLASSIFIER, flat(tmp_path / "b.png", 9), out, labels="yolo", overwrite=True)
    assert "1 earlier images" in warnings[0] and (out / "train/never/a.png").exists()


def test_nothing_is_written_through_a_linked_folder(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/images").symlink_to(flat(tmp_path / "in/a.bmp", 0).parent)
    with pytest.raises(official_ext.UserError, match="images is a link"):
        official_ext.predict(DETECTOR, tmp_path / "in", tmp_path / "out", labels="label_studio", overwrite=True)


def test_a_mask_with_no_logits_is_as_uncertain_as_it_is_ragged():
    whole, halves, checkered = np.zeros((8, 8), int), np.arange(64).reshape(8, 8) // 32, np.indices((8, 8)).sum(0) % 2
    found = [kinds.Mask().annotate({"mask": mask}, 0).uncertainty for mask in (whole, halves, checkered)]
    assert found == [0, 8 / 128, 112 / 128]


def test_a_runs_labels_score_as_its_own_predictions_and_train(tiny_run, exported, tmp_path, capsys):
    for seed in range(6):
        save(tmp_path / f"in/{seed}.png", blocks(40, 50, seed))
    command = ["predict", str(exported("icnet_pets", "onnx")), str(tmp_path / "in"), f"--output={tmp_path / 'out'}"]
    assert dispatch.main([*command, "--labels=coco"]) == 0 and "Label these first" in capsys.readouterr().out
    scores = official_ext.evaluate(tiny_run("icnet_pets"), data=tmp_path / "out", split="train").metrics
    assert scores["accuracy"] > 0.999
    tiny.train("icnet_custom", tmp_path / "again", task__data__path=str(tmp_path / "out"), trainer__train_steps=1)


EVERY_LAYOUT = [
    *((model, form) for model in (DETECTOR, model_of(segment, CLASSES)) for form in FORMATS),
    (CLASSIFIER, "yolo"),
    (CLASSIFIER, "label_studio"),
    (TAGGER, "label_studio"),
]


@pytest.mark.parametrize(("model", "form"), EVERY_LAYOUT)
def test_two_batches_in_a_folder_are_the_data_set_that_one_would_be(model, form, tmp_path):
    images = [save(tmp_path / f"in/{name} é.png", blocks(8, 9, seed)) for seed, name in enumerate("abc")]
    official_ext.predict(model, images, tmp_path / "once", labels=form)
    with helpers.warnings_logged() as warnings:
        for batch in (images[:2], images[1:]):
            official_ext.predict(model, batch, tmp_path / "twice", labels=form)
    once, twice = (helpers.contents(tmp_path / name) | {MANIFEST: None} for name in ("once", "twice"))
    assert twice == once and not warnings


def test_a_batch_of_other_classes_or_in_another_format_is_refused(tmp_path):
    a, b = flat(tmp_path / "a.png", 0), flat(tmp_path / "b.png", 9)
    official_ext.predict(DETECTOR, a, out := tmp_path / "out", labels="yolo")
    for model, form in ((model_of(detect, CLASSES[::-1]), "yolo"), (DETECTOR, "coco"), (DETECTOR, "voc")):
        with pytest.raises(official_ext.UserError, match=r"with other classes, for a\.png"):
            official_ext.predict(model, b, out, labels=form)
    official_ext.predict(DETECTOR, [a, b], out, labels="coco")
    assert not (out / "train.txt").exists() and len(read_back(read_boxes(at(out)))) == 2


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    ("own", "output"),
    [
        (["images/train/a.jpg", "images/val/b.jpg"], ""),
        (["JPEGImages/a.jpg"], ""),
        (["cat/a.jpg", "dog/b.jpg"], ""),
        (["annotations/instances_val2017.json"], ""),
        (["dataset.yaml"], ""),
        (["train/images/a.jpg"], "valid"),
        (["images/train/a.jpg", "images/val/b.jpg"], "images/val/more"),
    ],
)
def test_nothing_is_written_into_a_users_data_set(form, own, output, tmp_path):
    for name in own:
        (path := tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("train: ../a\nval: ../b\n")
    image, before = flat(tmp_path / "new.png", 0), helpers.contents(tmp_path / "mine")
    with pytest.raises(official_ext.UserError, match="pass for true labels"):
        official_ext.predict(DETECTOR, image, tmp_path / "mine" / output, labels=form, overwrite=True)
    assert helpers.contents(tmp_path / "mine") == before


def test_a_split_made_from_pre_labels_and_a_models_own_data_are_left_alone(tmp_path):
    images = [flat(tmp_path / f"{level}.png", level) for level in (0, 9)]
    official_ext.predict(DETECTOR, images, out := tmp_path / "out", labels="yolo")
    (out / "images/val").mkdir()
    shutil.move(out / "images/train/9.png", out / "images/val")
    with pytest.raises(official_ext.UserError, match=r"images/val/9\.png"):
        official_ext.predict(DETECTOR, images[0], out, labels="yolo", overwrite=True)
    with pytest.raises(official_ext.UserError, match="the model's training data"):
        prelabels.require_outside_data(tmp_path / "pets/batch_2", str(tmp_path / "pets"))


def test_a_format_of_ones_own(tmp_path, monkeypatch):
    monkeypatch.setattr(writers, "WRITERS", dict(writers.WRITERS))

    @readers.register_writer("counts", "boxes")
    class Counts(readers.LabelWriter):
        subfolders, lists = ("images",), ("counts.txt",)

        def add(self, picture, annotation):
            return len(annotation.boxes)

        def finish(self, entries):
            self.write_lines("counts.txt", (f"{entry.picture.name} {entry.kept}" for entry in entries()))

    official_ext.predict(DETECTOR, flat(tmp_path / "a.png", 0), tmp_path / "out", labels="counts", min_score=1)
    assert (tmp_path / "out/counts.txt").read_text() == "a.png 0\n" and (tmp_path / "out/images/a.png").exists()
    with pytest.raises(official_ext.UserError, match="already registered"):
        readers.register_writer("coco", "boxes")(Counts)
