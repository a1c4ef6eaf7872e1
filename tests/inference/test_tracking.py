"""`predict --track`, with a detector of coloured squares."""

import csv
import dataclasses
import json
import shutil

import av
import cv2
import motmetrics
import numpy as np
import pytest
from lxml import etree

import official_ext
from official_ext import kinds
from official_ext.cli import dispatch
from official_ext.inference import frame_folders
from official_ext.kinds import dispatch as output_kinds
from tests.data.readers.writers import at, load, read_boxes
from tests.serving import helpers
from tests.serving.helpers import blocks, model_of, save

HEIGHT, WIDTH, COUNT = 120, 320, 14
LINES = ["160,0,160,120", "0,100,319,100"]


def squares(images):
    """A square's class is its channel, and its score is its brightness. Each field is a function of its box."""
    rows, counts = np.zeros((len(images), 6, 6), np.float32), np.zeros(len(images), np.int32)
    for place, image in enumerate(images):
        for label in range(3):
            for x, y, width, height, _ in cv2.connectedComponentsWithStats(np.uint8(image[..., label] > 0))[2][1:7]:
                box = np.divide([y, x, y + height, x + width], image.shape[:2] * 2)
                rows[place, counts[place] % 6] = *box, image[y, x, label] / 255, label
                counts[place] = min(counts[place] + 1, 6)
    outputs = {"detection_boxes": rows[..., :4], "detection_scores": rows[..., 4], "num_detections": counts}
    return {**outputs, "detection_classes": rows[..., 5].astype(np.int32)}


DETECTOR = model_of(squares, best_threshold=0.5, network_input_size=None)
CORNERS = [[0, 1], [0, 3], [2, 3], [2, 1]]
FIELDS = {
    "masks": (
        kinds.InstanceMasks(),
        lambda boxes: np.pad(np.ones((*boxes.shape[:2], 8, 8)), [(0, 0), (0, 0), (1, 1), (1, 1)]),
    ),
    "oriented": (kinds.OrientedBoxes(), lambda boxes: boxes[..., CORNERS]),
    "keypoints": (kinds.Keypoints(names=("a", "b")), lambda boxes: np.insert(boxes[..., CORNERS[::2]], 2, 0.9, axis=3)),
    "plug-in": (kinds.Points("tip"), lambda boxes: boxes[..., :2]),
}


def with_field(name):
    field, values = FIELDS[name]

    def run(images):
        outputs = squares(images)
        return {**outputs, field.output_name: values(outputs["detection_boxes"]).astype(np.float32)}

    return model_of(run, best_threshold=0.5, output_kinds=output_kinds.to_json([kinds.Boxes(fields=[field])]))


def truth(number):
    """By id: left, top, class and brightness. Red fades, and is then hidden. Green comes late. Blue is never sure."""
    found = {1: (100 + 8 * number, 20, 0, 80 if number == 4 else 230), 2: (210 - 8 * number, 60, 1, 200)}
    return {key: row for key, row in found.items() if number not in {1: (9,), 2: (0, 1)}[key]}


def picture(number):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for left, top, label, level in [*truth(number).values(), (10, 90, 2, 100)]:
        pixels[top : top + 20, left : left + 20, label] = level
    return pixels


# The frame in which green is first seen has no id for it yet.
EXPECTED = [(n, key, row[0], row[1]) for n in range(COUNT) for key, row in truth(n).items() if (n, key) != (2, 2)]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("clip") / "walk.mov"
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", rate=10)
        stream.height, stream.width, stream.pix_fmt = HEIGHT, WIDTH, "rgb24"
        for number in range(COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number), "rgb24")))
        container.mux(stream.encode(None))
    return path


def frames_in(folder, pattern="walk_{}.png"):
    for number in range(COUNT):
        save(folder / pattern.format(number), picture(number))
    return folder


def rows_in(folder):
    return json.loads((folder / "predictions.json").read_text())


def tracks_in(folder):
    return [(row["frame"], row["track_id"], *row["bbox"][:2]) for row in rows_in(folder)]


def table(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


def test_a_videos_rows_tracks_crossings_and_overlay(clip, tmp_path):
    with helpers.warnings_logged() as warnings:
        result = official_ext.predict(DETECTOR, clip, tmp_path, line=LINES, batch_size=3)
    assert tracks_in(tmp_path) == EXPECTED and (result.tracks, result.frames) == (2, COUNT) and not warnings
    mot = motmetrics.io.loadtxt(tmp_path / "walk.tracks.txt")  # It takes 1 from each place.
    assert [(n - 1, key, row.X + 1, row.Y + 1) for (n, key), row in mot.iterrows()] == EXPECTED
    assert set(mot.Width) == set(mot.Height) == {20}
    assert table(tmp_path / "crossings.csv") == [
        ["file_name", "frame", "line", "track_id", "category", "direction"],
        ["walk.mov", "7", "0", "1", "red", "right"],
        ["walk.mov", "8", "0", "2", "green", "left"],
    ]
    assert result.crossings == [{"left": {"green": 1}, "right": {"red": 1}}, {"up": {}, "down": {}}]
    assert [int(row[2]) for row in table(tmp_path / "counts.csv")[1:]] == np.bincount(
        [n for n, *_ in EXPECTED]
    ).tolist()
    with av.open(str(tmp_path / "walk.overlay.mp4")) as container:
        drawn = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert len(drawn) == COUNT and drawn[-1][45, 159:162].max() > 200  # The line.
    assert drawn[-1][29:32, 130].max() > 150 > drawn[0][29:32, 130].max()  # Red's trail.


def test_the_generator_gives_the_same_from_a_video_a_folder_or_arrays(clip, tmp_path):
    for frames in (clip, str(frames_in(tmp_path)), map(picture, range(COUNT))):
        found = list(official_ext.track(DETECTOR, frames, line=LINES))
        rows = [
            (each.number, *row)
            for each in found
            for row in zip(each.objects["track_id"], each.objects["boxes"], strict=True)
        ]
        assert [(n, key, round(box[1] * WIDTH), round(box[0] * HEIGHT)) for n, key, box in rows] == EXPECTED
        assert found[-1].counts[0] == {"left": {"green": 1}, "right": {"red": 1}}
    assert found[-1].draw().size == (WIDTH, HEIGHT)
    with pytest.raises(official_ext.UserError, match="not one ndarray"):
        official_ext.track(DETECTOR, picture(0))


@pytest.mark.parametrize("pattern", ["walk_{}.png", "walk_{:06}.png"])
def test_a_folder_is_one_video_in_natural_order(pattern, tmp_path):
    official_ext.predict(DETECTOR, frames_in(tmp_path / "walk", pattern), out := tmp_path / "out", line=LINES[0])
    assert tracks_in(out) == EXPECTED and all(row["file_name"] == pattern.format(row["frame"]) for row in rows_in(out))
    assert [row[0] for row in table(out / "crossings.csv")[1:]] == [pattern.format(7), pattern.format(8)]
    assert {path.name for path in out.glob("walk*")} == {"walk.tracks.txt", "walk.overlay.mp4"}


def test_each_video_has_its_own_ids_and_files_and_a_second_command_replaces_only_its_own(clip, tmp_path):
    folders, out = [frames_in(tmp_path / "in" / name / "img1") for name in "ab"], tmp_path / "out"
    shutil.copy(clip, tmp_path / "in/a.mov")
    save(tmp_path / "in/cover.png", picture(0))
    result = official_ext.predict(DETECTOR, tmp_path / "in", out, line=LINES[0], pictures=False)
    assert tracks_in(out) == 3 * EXPECTED and result.crossings[0]["left"] == {"green": 3}
    assert "cover.png: is one image" in str(*result.problems)
    official_ext.predict(DETECTOR, folders[1], out, track=True, frame_stride=2, pictures=False)
    assert {path.name for path in out.glob("*.txt")} == {f"{stem}.tracks.txt" for stem in ("a", "a_img1", "b_img1")}
    assert tracks_in(out) == 2 * EXPECTED + [row for row in EXPECTED if row[0] % 2 == 0]
    assert [row[0][:2] for row in table(out / "crossings.csv")[1:]] == ["a.", "a.", "a/", "a/"]


def test_a_broken_frame_is_named_and_the_tracks_go_on(tmp_path):
    (frames_in(tmp_path / "walk") / "walk_6.png").write_bytes(b"not a picture")
    result = official_ext.predict(DETECTOR, tmp_path / "walk", tmp_path / "out", line="0,0,9,9", pictures=False)
    assert "walk_6.png were passed over" in str(*result.problems) and len(table(tmp_path / "out/crossings.csv")) == 1
    assert tracks_in(tmp_path / "out") == [row for row in EXPECTED if row[0] != 6]


@pytest.mark.parametrize(
    ("names", "places"),
    [
        (["f_5", "f_10", "f_15", "f_30"], [0, 1, 2, 5]),
        (["cam2_0098", "cam2_0099", "cam2_0100", "cam2_0102"], [0, 1, 2, 4]),
        (["at_120058", "at_120059", "at_120100"], [0, 1, 2]),
        (["1_98", "1_99", "2_00"], [0, 1, 2]),
        (["a", "b"], [0, 1]),
    ],
)
def test_a_counter_in_the_names_shows_missing_frames(names, places):
    assert frame_folders._places([f"{name}.jpg" for name in names]) == places


@pytest.mark.parametrize("tile_size", [None, 96])
@pytest.mark.parametrize("name", FIELDS)
def test_objects_keep_their_fields_also_in_tiles(name, tile_size, clip, tmp_path):
    model, options = with_field(name), {"tile_size": tile_size, "frame_stride": 2}
    official_ext.predict(model, clip, tmp_path / "plain", min_score=0.2, pictures=False, **options)
    official_ext.predict(model, clip, tmp_path / "out", track=True, **options)
    tracked, plain = rows_in(tmp_path / "out"), rows_in(tmp_path / "plain")
    assert sorted((row["frame"], row.pop("track_id")) for row in tracked) == [
        row[:2] for row in EXPECTED if row[0] % 2 == 0
    ]
    assert all(row in plain and len(row) > 5 for row in tracked)


@pytest.mark.parametrize(
    ("name", "tag"), [(None, "box"), ("oriented", "box"), ("masks", "polygon"), ("keypoints", "skeleton")]
)
def test_cvats_tracks_end_where_an_object_is_lost_and_read_back(name, tag, clip, tmp_path):
    model = with_field(name) if name else DETECTOR
    model = dataclasses.replace(model, metadata={**model.metadata, "classes": ['a <"red"> & é', "green", "blue"]})
    official_ext.predict(model, clip, tmp_path / "out", track=True, labels="cvat", pictures=False)
    red, green = etree.parse(path := tmp_path / "out/walk.cvat.xml").findall("track")
    assert [(each.get("id"), each.get("label")) for each in (red, green)] == [("1", 'a <"red"> & é'), ("2", "green")]
    assert [(int(each.get("frame")), each.get("outside")) for each in red] == [
        (n, str(int(n == 9))) for n in range(COUNT)
    ]
    assert [int(each.get("frame")) for each in green] == list(range(3, COUNT)) and {each.tag for each in red} == {tag}
    if name == "keypoints":
        assert [(each.get("label"), each.get("points")) for each in red[0]] == [
            ("a", "100.00,20.00"),
            ("b", "120.00,40.00"),
        ]
        return
    frames_in(tmp_path / "data/images", "frame_{:06}.png")
    shutil.copy(path, tmp_path / "data/annotations.xml")
    boxes = np.concatenate([each["boxes"] for each in load(read_boxes(at(tmp_path / "data"))).examples])
    expected = [(top, left, top + 20, left + 20) for *_, left, top in EXPECTED]
    np.testing.assert_allclose(boxes * (HEIGHT, WIDTH, HEIGHT, WIDTH), expected, atol=1.01 if name == "masks" else 0.01)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (model_of(helpers.mean_color), {"track": True}, "no such detector"),
        (model_of(helpers.brightest_channel), {"line": LINES}, "no such detector"),
        (DETECTOR, {"track": True, "labels": "coco"}, "Use --labels=cvat"),
        (DETECTOR, {"labels": "cvat"}, "Add --track"),
        (DETECTOR, {"frame_rate": 5}, "Add --track"),
        (DETECTOR, {"track": True, "frame_rate": 0}, "--frame_rate: must be"),
    ],
)
def test_what_cannot_be_tracked_is_refused_before_any_work(model, options, message, clip, tmp_path):
    with pytest.raises(official_ext.UserError, match=message):
        official_ext.predict(model, clip, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_line_outside_the_frames_is_named_with_their_size(clip, tmp_path):
    (problem,) = official_ext.predict(DETECTOR, clip, tmp_path, line="400,0,400,100").problems
    assert "320 wide and 120 high" in problem.message and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("step", "reason"), [(8, "differ in size"), (0, "no more alike")])
def test_unrelated_photographs_are_refused_unless_they_are_given_a_rate(step, reason, tmp_path):
    for seed in range(5):
        save(tmp_path / f"in/{seed}.png", blocks(40, 60 + step * seed, seed))
    with pytest.raises(official_ext.UserError, match=f"holds unrelated images, not frames: .*{reason}"):
        official_ext.predict(DETECTOR, tmp_path / "in", tmp_path / "out", track=True)
    assert official_ext.predict(DETECTOR, tmp_path / "in", tmp_path / "out", track=True, frame_rate=2).frames == 5


def test_a_camera_that_pans_gives_no_unrelated_photographs(tmp_path):
    scene = blocks(80, 300)
    for number in range(10):
        save(tmp_path / f"in/{number}.png", scene[:, 15 * number :][:, :120])
    assert official_ext.predict(DETECTOR, tmp_path / "in", tmp_path / "out", track=True, pictures=False).frames == 10


def test_an_exports_weak_detections_reach_the_tracker_from_the_command_line(exported, tmp_path, capsys):
    folder = shutil.copytree(exported("yolo_custom", "onnx"), tmp_path / "export")
    frames = [blocks(64, 64), blocks(64, 64) - blocks(64, 64) // 50]
    best = [official_ext.load_model(folder, min_score=0)(each)["detection_scores"].max() for each in frames]
    for number, place in enumerate(np.argsort(best)[::-1]):
        save(tmp_path / f"in/{number}.png", frames[place])
    metadata = json.loads((folder / "metadata.json").read_text())
    (folder / "metadata.json").write_text(json.dumps({**metadata, "best_threshold": (threshold := float(max(best)))}))
    command = [
        "predict",
        str(folder),
        f"{tmp_path}/in",
        f"--output={tmp_path}/out",
        "--line=1,1,9,9",
        "--line=0,9,60,9",
    ]
    assert dispatch.main(command) == 0 and "Line 1 (0,9,60,9): up: 0; down: 0" in capsys.readouterr().out
    later = [row for row in rows_in(tmp_path / "out") if row["frame"]]
    assert later and all(row["score"] < threshold for row in later)
