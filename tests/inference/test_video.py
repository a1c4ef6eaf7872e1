import csv
import json
import re
import sys
import weakref
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext.cli import dispatch
from official_ext.inference import video
from official_ext.inference.predictor import Predictor
from tests.serving import helpers
from tests.serving.helpers import blocks, model_of, save

SEGMENTER, CLASSIFIER = model_of(helpers.brightest_channel), model_of(helpers.mean_color)


def write_video(path, count=7, size=(32, 48), rate=10, times=None, turn=None, sound_s=0, **options):
    """Returns the frames' pixels. Only a .mov is lossless."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pictures, is_lossless = [blocks(*size, seed) for seed in range(count)], path.suffix == ".mov"
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream("png" if is_lossless else "h264", rate=rate)
        (stream.height, stream.width), stream.pix_fmt = size, "rgb24" if is_lossless else "yuv420p"
        sound = container.add_stream("pcm_s16le", rate=8000, layout="mono") if sound_s else None
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        for picture, time in zip(pictures, times or range(count), strict=True):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        for second in range(sound_s):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, 8000 * second
            container.mux(sound.encode(silence))
    return pictures


def table(folder):
    with open(folder / "predictions.csv", newline="") as file:
        return list(csv.DictReader(file))


def masks(folder):
    return {int(path.stem): np.array(Image.open(path)) for path in sorted(folder.iterdir())}


def times_in(path):
    with av.open(str(path)) as container:
        return [frame.pts * frame.time_base for frame in container.decode(video=0)]


def test_a_detectors_frames_get_the_results_that_they_get_as_images(exported, tmp_path, capsys):
    for number, picture in enumerate(write_video(tmp_path / "clip.mov")):
        save(tmp_path / f"stills/{number}.png", picture)
    rows = {}
    for name, flags in (("clip.mov", ["--frame_stride=3"]), ("stills", [])):
        command = ["predict", exported("yolo_custom", "onnx"), tmp_path / name, f"--output={tmp_path}/{name}.out"]
        assert dispatch.main([*map(str, command), "--min_score=0", "--batch_size=1", *flags]) == 0
        rows[name] = json.loads((tmp_path / f"{name}.out/predictions.json").read_text())
    stills = [{**row, "file_name": "clip.mov", "frame": int(row["file_name"][0])} for row in rows["stills"]]
    assert rows["clip.mov"] == [row for row in stills if row["frame"] % 3 == 0]
    assert {row["frame"] for row in rows["clip.mov"]} == {0, 3, 6} and "(3 frames)" in capsys.readouterr().out


def test_rows_keep_the_order_of_files_and_frames(tmp_path):
    pictures = write_video(tmp_path / "in/b.mov", 3)
    for name in "ac":
        save(tmp_path / f"in/{name}.png", pictures[1])
    result = official_ext.predict(CLASSIFIER, tmp_path / "in", tmp_path / "out", batch_size=2)
    rows = table(tmp_path / "out")
    places = [(row.pop("file_name"), row.pop("frame")) for row in rows]
    assert places == [("a.png", ""), ("b.mov", "0"), ("b.mov", "1"), ("b.mov", "2"), ("c.png", "")]
    assert rows[0] == rows[2] == rows[4] != rows[1] and (result.count, result.frames) == (3, 3)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirror", [False, True])
def test_a_phones_video_is_turned_upright(degrees, mirror, tmp_path):
    (picture,) = write_video(tmp_path / "a.mov", 1, turn=(degrees, mirror))
    upright = np.rot90(picture, degrees // 90)[:, :: -1 if mirror else 1]
    official_ext.predict(SEGMENTER, tmp_path / "a.mov", tmp_path / "out", pictures=False)
    np.testing.assert_array_equal(masks(tmp_path / "out/a.frames")[0], upright.argmax(axis=2))


@pytest.mark.parametrize(("name", "rate", "stride"), [("a.mp4", Fraction(30000, 1001), 1), ("a.mkv", 30, 3)])
def test_the_overlay_plays_at_the_same_rate(name, rate, stride, tmp_path):
    write_video(tmp_path / name, 6, (200, 340), rate, turn=(90, False))
    official_ext.predict(SEGMENTER, tmp_path / name, tmp_path / "out", frame_stride=stride)
    player = cv2.VideoCapture(str(tmp_path / "out/a.overlay.mp4"))
    assert player.get(cv2.CAP_PROP_FPS) == pytest.approx(rate / stride)
    assert player.get(cv2.CAP_PROP_FRAME_COUNT) == 6 / stride and player.read()[1].shape == (340, 200, 3)


def test_an_uneven_rate_is_kept(tmp_path):
    write_video(tmp_path / "a.mov", 4, times=[0, 1, 7, 9])
    official_ext.predict(CLASSIFIER, tmp_path / "a.mov", tmp_path / "out")
    assert times_in(tmp_path / "out/a.overlay.mp4") == [Fraction(time, 10) for time in (0, 1, 7, 9)]


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp", "a.tif"])
def test_animations_and_pages_are_frames(name, tmp_path):
    sizes = [(9, 13), (9, 13), (21, 5) if name == "a.tif" else (9, 13)]
    truths = [blocks(*size, seed).argmax(axis=2) for seed, size in enumerate(sizes)]
    first, *rest = (Image.fromarray(255 * np.eye(3, dtype=np.uint8)[truth]) for truth in truths)
    first.save(tmp_path / name, save_all=True, append_images=rest, duration=[40, 200, 80], lossless=True)
    official_ext.predict(SEGMENTER, tmp_path / name, tmp_path / "out", frame_stride=2)
    np.testing.assert_equal(masks(tmp_path / "out/a.frames"), {0: truths[0], 2: truths[2]})
    assert times_in(tmp_path / "out/a.overlay.mp4") == [0, 2 if name == "a.tif" else Fraction(240, 1000)]


def test_a_thumbnail_or_a_depth_map_is_no_frame(tmp_path):
    picture, small = Image.fromarray(blocks(16, 16)), Image.fromarray(blocks(8, 8))
    picture.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[small.copy()])
    small.encoderinfo = {"tiffinfo": {254: 1}}
    picture.save(tmp_path / "b.tif", save_all=True, append_images=[small])
    assert Image.open(tmp_path / "b.tif").n_frames == 2
    assert official_ext.predict(CLASSIFIER, tmp_path, tmp_path / "out").frames == 0
    assert "frame" not in table(tmp_path / "out")[0]


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi"])
def test_a_broken_video_is_called_one_and_the_rest_are_done(name, tmp_path):
    write_video(cut := tmp_path / "in" / name, 40, movflags="+faststart")
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size * 2 // 3])
    (tmp_path / "in/a.mp4").write_bytes(b"\0\0\0\x18ftypisom\0\0\2\0isomiso2\0\0\0\x08free")
    (tmp_path / "in/b.mov").touch()
    write_video(tmp_path / "in/whole.mkv", 2, sound_s=3)
    result = official_ext.predict(CLASSIFIER, tmp_path / "in", tmp_path / "out")
    assert [problem.message.startswith("a broken video") for problem in result.problems] == [True] * 3
    assert result.count == 1 and f"stops at frame {result.frames - 2} " in result.problems[2].message
    assert 0 < len(times_in(tmp_path / "out/cut.overlay.mp4")) == result.frames - 2 < 40
    assert [row["file_name"] for row in table(tmp_path / "out")][-3:] == [name, "whole.mkv", "whole.mkv"]


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "other.mov", 1)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mov\n")
    result = official_ext.predict(CLASSIFIER, tmp_path / "a.mp4", tmp_path / "out")
    assert (result.frames, len(result.problems)) == (0, 1)


def test_no_frame_is_kept_once_it_is_written(tmp_path, monkeypatch):
    seen, alive, read = [], [], Predictor.read

    def watched(model, image):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(pixels := read(model, image)))
        return pixels

    monkeypatch.setattr(Predictor, "read", watched)
    write_video(tmp_path / "a.mp4", 20)
    official_ext.predict(CLASSIFIER, tmp_path / "a.mp4", tmp_path / "out", batch_size=2)
    assert len(alive) == 20 and max(alive) <= 8  # A batch at each stage, and one that is being let go.


def test_a_corrected_frame_is_kept_and_an_earlier_strides_are_not(tmp_path):
    write_video(tmp_path / "a.mov", 4)
    for stride in (1, 2):
        official_ext.predict(SEGMENTER, tmp_path / "a.mov", tmp_path / "out", frame_stride=stride, pictures=False)
    assert list(masks(tmp_path / "out/a.frames")) == [0, 2]
    save(tmp_path / "out/a.frames/000002.png", blocks(4, 4))
    before = helpers.contents(tmp_path / "out")
    with pytest.raises(official_ext.UserError, match=r"a\.frames/000002\.png"):
        official_ext.predict(SEGMENTER, tmp_path / "a.mov", tmp_path / "out")
    assert helpers.contents(tmp_path / "out") == before


def test_a_full_disk_keeps_the_earlier_overlay(tmp_path):
    write_video(tmp_path / "a.mov", 4)
    official_ext.predict(CLASSIFIER, tmp_path / "a.mov", tmp_path / "out")
    before = helpers.contents(tmp_path / "out")
    with helpers.files_of_at_most(3000), pytest.raises(OSError):
        official_ext.predict(CLASSIFIER, tmp_path / "a.mov", tmp_path / "out")
    assert helpers.contents(tmp_path / "out") == before


def test_without_the_extra_a_video_names_it_and_an_animation_is_predicted(tmp_path, monkeypatch):
    first, *rest = map(Image.fromarray, write_video(tmp_path / "a.mov", 2))
    first.save(tmp_path / "b.gif", save_all=True, append_images=rest)
    monkeypatch.setitem(sys.modules, "av", None)
    result = official_ext.predict(CLASSIFIER, tmp_path, tmp_path / "out")
    assert result.frames == 2 and "pip install 'av>=18'" in result.problems[0].message


def write_numbered(path, codec, times=range(100), rate=25):
    """The top of each frame shows its number, as twice that grey level. Noise below gives the frames some bytes."""
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            codec,
            rate=rate,
            options={"g": "10", "qmin": "2", "qmax": "40" if codec == "libvpx" else "25" if codec == "h264" else "4"},
        )
        stream.width, stream.height, stream.pix_fmt = 96, 64, "yuvj420p" if codec == "mjpeg" else "yuv420p"
        for number, time in enumerate(times):
            picture = np.roll(noise, number, axis=1)
            picture[:32] = 2 * number
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def numbers_shown(path, out, **options):
    """By `frame`, the number that the picture shows; and the problems."""
    model = model_of(lambda images: {"shown": images[:, :8].mean(axis=(1, 2, 3)) / 2})
    result = official_ext.predict(model, path, out, **options)
    return {row["frame"]: row["shown"] for row in json.loads((out / "predictions.json").read_text())}, result.problems


CODECS = [
    ("a.mkv", "h264"),
    ("a.webm", "libvpx"),
    ("a.avi", "mpeg4"),
    ("a.avi", "mjpeg"),
    ("a.avi", "h264"),
    ("a.mts", "h264"),
    ("a.flv", "flv"),
    ("a.flv", "h264"),
    ("a.mp4", "h264"),
    ("a.wmv", "wmv2"),
    ("a.mpg", "mpeg2video"),
]


@pytest.mark.parametrize(("name", "codec"), CODECS)
def test_frames_after_damage_keep_their_numbers_and_the_lost_are_named(name, codec, tmp_path):
    write_numbered(path := tmp_path / name, codec)
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 5 : len(data) // 2] = bytes(len(data) // 2 - len(data) * 2 // 5)
    path.write_bytes(data)
    shown, (problem,) = numbers_shown(path, tmp_path / "out")
    wrong = [number for number, seen in shown.items() if abs(seen - number) >= 2]
    # AVI does not say in which order B-frames are shown, so the last frame before the loss may be a later one.
    assert {0, 20, 80, 99} <= shown.keys() and all(number + 1 not in shown for number in wrong)
    assert not wrong or (name, codec) == ("a.avi", "h264")
    stretches = re.findall(r"(\d+)(?: to (\d+))?", problem.message)
    named = {number for first, last in stretches for number in range(int(first), int(last or first) + 1)}
    assert named == set(range(100)) - shown.keys()


@pytest.mark.parametrize(("name", "codec"), CODECS[:-1])
def test_an_uneven_or_a_slow_rate_is_no_damage(name, codec, tmp_path):
    for times, rate in (([*range(12), 40, 41, 43, 70, 71], 25), (range(5), 1)):
        write_numbered(tmp_path / name, codec, times, rate)
        shown, problems = numbers_shown(tmp_path / name, tmp_path / "out")
        assert list(shown) == list(range(len(times))) and not problems


def pq(light):
    power = np.asarray(light) ** (2610 / 16384)
    return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)


@pytest.mark.parametrize("matrix", [8, 10, 14, 13], ids=["YCgCo", "BT.2020-CL", "ICtCp", "chroma-derived"])
def test_rare_colour_matrices_give_the_true_colour(matrix, tmp_path):
    """The planes come from the standards' forward equations."""
    light = np.array([0.2, 0.05, 0.1])
    red, green, blue = rgb = pq(light) if matrix == 14 else 1.0993 * light**0.45 - 0.0993
    luma, constant = rgb @ [0.2627, 0.678, 0.0593], 1.0993 * (light @ [0.2627, 0.678, 0.0593]) ** 0.45 - 0.0993
    long, medium, short = pq(np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) @ light / 4096)
    planes = {
        8: [green / 2 + (red + blue) / 4, green / 2 - (red + blue) / 4, (red - blue) / 2],
        10: [constant, (blue - constant) / 1.5816, (red - constant) / 0.9936],
        13: [luma, (blue - luma) / 1.8814, (red - luma) / 1.4746],
        14: [
            (long + medium) / 2,
            (6610 * long - 13613 * medium + 7003 * short) / 4096,
            (17933 * long - 17390 * medium - 543 * short) / 4096,
        ],
    }[matrix]
    codes = np.rint(np.multiply(planes, [219, 224, 224]) + np.array([16, 128, 128])).astype(np.uint8)
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("h264", rate=1, options={"qp": "0"})
        stream.width, stream.height, stream.pix_fmt, stream.codec_context.colorspace = 16, 16, "yuv444p", matrix
        frame = av.VideoFrame.from_ndarray(np.tile(codes[:, None, None], (1, 16, 16)), "yuv444p")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    with video.open_clip(str(tmp_path / "a.mkv"), 1) as clip:
        ((_, pixels),) = clip.frames
    np.testing.assert_allclose(pixels[8, 8], 255 * rgb, atol=2)
