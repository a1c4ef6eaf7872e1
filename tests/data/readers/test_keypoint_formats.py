"""Keypoints as COCO, YOLO pose, CVAT and DeepLabCut write them, and as our pre-labels do."""

import html
import json

import numpy as np
import pytest

import official_ext
from official_ext import UserError, kinds
from official_ext.data import readers
from official_ext.data.readers.parsers.skeletons import RULE, Skeleton
from official_ext.kinds import dispatch
from tests.data.readers.tool_exports import HEIGHT, WIDTH, cvat_image, files, image
from tests.data.readers.writers import at, load, read_boxes, write
from tests.serving.helpers import model_of

NAMES = ["nose", "left ear", "right ear"]
POSE = kinds.Keypoints(names=NAMES, mirror_pairs=[[1, 2]], skeleton=[[0, 1], [0, 2]], sigma=[0.02, 0.1, 0.1])


def read(request, names=NAMES):
    """The data's own skeleton, and each image's objects as rows of x, y and COCO's visibility."""
    source = readers.read(request, (kinds.Boxes(fields=[kinds.Keypoints(names=names)]),), readers.BoxOptions())
    loaded = load(source)
    if loaded.problems:
        raise UserError(loaded.problems[0])
    found = [np.nan_to_num(each["keypoints"][..., [1, 0, 2]] * [WIDTH, HEIGHT, 2]) for each in loaded.examples]
    return Skeleton.from_rule(source.rules.get(RULE, {})), found, loaded.examples


def coco(root, objects):
    category = {"id": 3, "name": "cat", "keypoints": NAMES, "skeleton": [[1, 2], [1, 3]]}
    rows = [{"image_id": 1, "category_id": 3, "keypoints": each.ravel().tolist()} for each in objects]
    rows[0]["bbox"] = [1, 1, 30, 30]
    document = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": [category], "annotations": rows}
    others = {**document, "annotations": [{"image_id": 1, "category_id": 3, "bbox": [1, 1, 9, 9]}]}
    contents = {"annotations/person_keypoints_train.json": document, "annotations/instances_train.json": others}
    return files(root, contents, ["train/a.jpg"])


def yolo(root, objects):
    lines = [
        f"0 .5 .5 {0.9 - n / 10} .9 " + " ".join(map(str, (each / [WIDTH, HEIGHT, 1]).flat))
        for n, each in enumerate(objects)
    ]
    data = {
        "train": "images",
        "names": ["cat"],
        "kpt_shape": [3, 3],
        "kpt_names": {0: NAMES},
        "skeleton": [[0, 1], [0, 2]],
    }
    return files(root, {"labels/a.txt": "\n".join(lines), "data.yaml": data}, ["images/a.jpg"])


def cvat_points(points):
    rows = [
        f'<points label="{name}" points="{x},{y}" outside="{int(seen == 0)}" occluded="{int(seen == 1)}"/>'
        for name, (x, y, seen) in zip(NAMES, points, strict=True)
    ]
    return "".join(reversed(rows))


def cvat_file(body):
    svg = "".join(f'<line data-type="edge" data-node-from="1" data-node-to="{end}"></line>' for end in (2, 3))
    svg += "".join(f'<circle data-node-id="{n}" data-label-name="{name}"></circle>' for n, name in enumerate(NAMES, 1))
    labels = f"<label><name>cat</name><type>skeleton</type><svg>{html.escape(svg)}</svg></label>"
    labels += "".join(f"<label><name>{name}</name><type>points</type><parent>cat</parent></label>" for name in NAMES)
    return {"annotations.xml": f"<annotations><meta><job><labels>{labels}</labels></job></meta>{body}</annotations>"}


def cvat(root, objects):
    drawn = "".join(f'<skeleton label="cat">{cvat_points(each)}</skeleton>' for each in objects)
    return files(root, cvat_file(cvat_image(drawn)), ["images/a.jpg"])


def cvat_video(root, objects):
    frames = [enumerate([each, each * [1, 1, 0]]) for each in objects]
    tracks = ("".join(f'<skeleton frame="{n}">{cvat_points(each)}</skeleton>' for n, each in own) for own in frames)
    body = "".join(f'<track label="cat">{track}</track>' for track in tracks)
    return files(root, cvat_file(body), [f"images/frame_00000{n}.PNG" for n in range(2)])


def deeplabcut(root, objects):
    columns = [("me", f"mouse{n}", name, axis) for n in range(len(objects) + 1) for name in NAMES for axis in "xy"]
    titles = ("scorer", "individuals", "bodyparts", "coords")
    rows = [[title, "", "", *cells] for title, cells in zip(titles, zip(*columns, strict=True), strict=True)]
    cells = [str(value) if seen else "" for each in objects for *place, seen in each for value in place]
    rows += [["labeled-data", "day 1", "a.jpg", *cells, *[""] * 6], ["labeled-data", "day 1", "b.jpg", "", ""]]
    table = "\r\n".join(map(",".join, rows))
    contents = {"labeled-data/day 1/CollectedData_me.csv": table, "labeled-data/day 1/machinelabels-iter0.csv": table}
    contents["config.yaml"] = {"Task": "gait", "skeleton": [NAMES[:2], NAMES[::2]]}
    return files(root, contents, [f"labeled-data/day 1/{name}.jpg" for name in "ab"])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tool", [coco, yolo, cvat, cvat_video, deeplabcut])
def test_each_tool_gives_its_points_their_names_and_links(tool, seed, tmp_path):
    rng = np.random.default_rng(seed)
    objects = np.dstack([rng.uniform(2, [WIDTH - 2, HEIGHT - 2], (3, 3, 2)), [[2, 1, 2], [0, 2, 2], [0, 0, 2]]])
    objects[..., 2] = np.where(objects[..., 2], 2, 0) if tool is deeplabcut else objects[..., 2]
    request = tool(tmp_path, objects := objects * (objects[..., 2:] > 0))
    skeleton, (found,), (example,) = read(request)
    assert (skeleton.names, skeleton.edges) == (NAMES, [NAMES[:2], NAMES[::2]])
    np.testing.assert_allclose(found, objects, atol=1e-3)
    if tool is not yolo:  # Even one point gets a box.
        point, box = example["keypoints"][2, 2, :2], example["boxes"][2]
        assert (box[:2] < point).all() and (point < box[2:]).all()
    # A run's points are found by name.
    np.testing.assert_allclose(read(request, NAMES[:0:-1])[1][0], objects[:, :0:-1], atol=1e-3)
    with pytest.raises(UserError, match="'nose', are not the 3 of"):
        read(request, ["snout", *NAMES[1:]])


def test_deeplabcuts_table_of_one_animal_may_have_been_through_a_spreadsheet(tmp_path):
    table = (
        "\ufeffscorer ;a;a;a;a\nbodyparts;nose;nose;tail;tail\n;;\ncoords;x;y;x;y\nlabeled-data\\v\\a.jpg;3,5;4;NaN;\n"
    )
    request = files(tmp_path, {"CollectedData.csv": table}, ["labeled-data/v/a.jpg"])
    np.testing.assert_allclose(read(request, ["nose", "tail"])[1], [[[[3.5, 4, 2], [0, 0, 0]]]], atol=1e-4)
    for old, new, message in [("3,5", "three", "line 5 cannot be read"), ("tail;", "tale;", "has no column of y")]:
        write(tmp_path / "CollectedData.csv", table.replace(old, new))
        with pytest.raises(UserError, match=rf"CollectedData\.csv: {message}"):
            read(request, ["nose", "tail"])


@pytest.mark.parametrize("above", ["Mouse 3\n", "Mouse 3,,\r\n,,\r\n", ",,\n", '"Paws, labelled"\n\n'])
def test_deeplabcuts_header_may_have_a_title_above_it(above, tmp_path):
    table = f"{above}scorer,a,a\nbodyparts,nose,nose\ncoords,x,y\nlabeled-data/v/a.jpg,3.5,4\n"
    request = files(tmp_path, {"CollectedData.csv": table}, ["labeled-data/v/a.jpg"])
    np.testing.assert_allclose(read(request, ["nose"])[1], [[[[3.5, 4, 2]]]], atol=1e-4)


def test_classes_with_their_own_points_share_one_list(tmp_path):
    categories = [
        {"id": 1, "name": "a", "keypoints": ["tip", "end"]},
        {"id": 2, "name": "b", "keypoints": ["top", "tip"]},
    ]
    rows = [{"image_id": 1, "category_id": n, "bbox": [0, 0, 9, 9], "keypoints": [1, 2, 2, 3, 4, 2]} for n in (1, 2)]
    document = {"images": [{"id": 1, "file_name": "a.jpg"}], "categories": categories, "annotations": rows}
    skeleton, (found,), _ = read(files(tmp_path, {"coco.json": document}), ["tip", "end", "top"])
    assert skeleton.names == ["tip", "end", "top"]
    np.testing.assert_allclose(found[..., 0], [[1, 3, 0], [3, 0, 1]], atol=1e-4)


def test_a_plain_detector_names_the_experiment_for_a_file_of_keypoints_alone(tmp_path):
    request = coco(tmp_path, np.ones((1, 3, 3)))
    assert load(read_boxes(request)).examples[0]["area"].tolist() == [81]
    (tmp_path / "annotations/instances_train.json").unlink()
    with pytest.raises(UserError, match="use --experiment=detect_keypoints"):
        read_boxes(request)


def test_skeletons_stay_out_of_a_plain_detectors_classes(tmp_path):
    assert not read_boxes(cvat(tmp_path, np.ones((1, 3, 3)))).classes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"flip_idx": [1, 2, 0]}, "data.yaml: 'flip_idx' must give"),
        ({"sigmas": [0.1]}, "data.yaml: 'sigmas' must be 3 numbers"),
        ({"kpt_shape": 3}, "data.yaml: 'kpt_shape' must be"),
        ({"kpt_names": ["a", "a", "b"]}, "data.yaml: each keypoint needs a name of its own"),
        ({"kpt_shape": [3, 2]}, "a.txt: line 1 has 14 columns, but a box with 3 keypoints has 11"),
    ],
)
def test_tables_that_do_not_fit_are_named(changes, message, tmp_path):
    request = yolo(tmp_path, np.ones((1, 3, 3)))
    write(path := tmp_path / "data.yaml", json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(UserError, match=message):
        read(request)


def model_with(field, points):
    def run(images):
        corners = np.linspace(0, 0.1, len(points))[:, None]
        found = {
            "boxes": corners + np.array([0, 0, 0.9, 0.9]),
            "scores": np.full(len(points), 0.9),
            "keypoints": points,
        }
        found = {name: np.float32(values) for name, values in found.items()} | {"classes": np.zeros(len(points), int)}
        return {f"detection_{name}": np.stack([values] * len(images)) for name, values in found.items()}

    return model_of(run, ["cat"], output_kinds=json.loads(json.dumps(dispatch.to_json([kinds.Boxes(fields=[field])]))))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("form", ["coco", "yolo", "deeplabcut"])
def test_pre_labels_read_back_also_in_two_batches(form, count, tmp_path):
    points = np.dstack([np.random.default_rng(count).uniform(0.1, 0.9, (count, 3, 2)), [[0.9, 0.3, 0.7]] * count])
    for name in ("a", "b"):
        official_ext.predict(
            model_with(POSE, points), image(tmp_path / name / f"{name}.jpg"), tmp_path / "out/x", labels=form
        )
    skeleton, found, _ = read(at(tmp_path / "out/x"))
    expected = np.dstack([points[..., 1::-1] * [WIDTH, HEIGHT], [[2, 1, 2]] * count])
    expected[:, 1] *= form != "deeplabcut"
    np.testing.assert_allclose(found, [expected] * 2, atol=0.01)
    assert skeleton == Skeleton(NAMES, [NAMES[:2], NAMES[::2]], [NAMES[1:]], dict(zip(NAMES, POSE.sigma, strict=True)))
    other = model_with(kinds.Keypoints(names=["x", "y", "z"]), points)
    with pytest.raises(UserError, match="with other classes"):
        official_ext.predict(other, tmp_path / "a", tmp_path / "out/x", labels=form)
