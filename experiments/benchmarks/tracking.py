"""Scores `predict --track` on a video with MOTChallenge's labels, by motmetrics, and times what tracking adds.

    python experiments/benchmarks/tracking.py VIDEO GT_TXT WORK_DIR --lines 250 384 520

`detect` is trained on every fifth of the first frames, and tracks the rest. The run and its raw detections stay in
WORK_DIR, so a second command only tracks. The count at each vertical line is set against the true boxes' centres.
`--time MODEL` also compares the CPU time of `predict` with and without tracking, in turns. That model is run on every
frame, but the stored detections replace its own, so it need not know people.
"""

import argparse
import dataclasses
import itertools
import json
import statistics
import tempfile
import time
from pathlib import Path

import av
import harness
import motmetrics
import numpy as np
from PIL import Image
from pycocotools import mask as coco_masks

import official_ext

TRAINING_STRIDE, TIMED_FRAMES = 5, 40


def write_frames(video: Path, truth: np.ndarray, work: Path, split: int) -> None:
    """The training set in `data`, and the frames from `split` on in `later`."""
    images, boxes = [], []
    for folder in ("data/images", "later"):
        (work / folder).mkdir(parents=True)
    with av.open(str(video)) as container:
        for number, frame in enumerate(container.decode(video=0)):
            name = f"{number:06}.jpg"
            if number >= split:
                frame.to_image().save(work / "later" / name, quality=95)
            elif number % TRAINING_STRIDE == 0:
                frame.to_image().save(work / "data/images" / name, quality=95)
                images.append({"id": number, "file_name": name, "width": frame.width, "height": frame.height})
                boxes += [{"image_id": number, "bbox": row[2:6].tolist()} for row in truth[truth[:, 0] == number + 1]]
    annotations = [{"id": number, "category_id": 1, **box} for number, box in enumerate(boxes, 1)]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "person"}]}
    (work / "data/annotations.json").write_text(json.dumps(document))


def replayed(work: Path, stride: int) -> official_ext.Predictor:
    """The run, giving its stored outputs for the later frames in turn."""
    if not (work / "outputs.npz").exists():
        model = official_ext.load_model(work / "run")
        rows = [model.run([model.read(path)])[0] for path in sorted((work / "later").iterdir())]
        (work / "model.json").write_text(json.dumps(model.metadata, default=str))
        np.savez(work / "outputs.npz", **{name: np.stack([row[name] for row in rows]) for name in rows[0]})
    stored, places = dict(np.load(work / "outputs.npz")), itertools.count(0, stride)

    def run_batch(images: np.ndarray) -> dict[str, np.ndarray]:
        rows = list(itertools.islice(places, len(images)))
        return {name: values[rows] for name, values in stored.items()}

    return official_ext.Predictor(run_batch, {**json.loads((work / "model.json").read_text()), "tile_size": None})


def scores(truth: np.ndarray, found: np.ndarray, frames: range) -> dict[str, float]:
    scorer = motmetrics.MOTAccumulator(auto_id=True)
    for number in frames:
        one, other = (rows[rows[:, 0] == number] for rows in (truth, found))
        iou = np.reshape(
            coco_masks.iou(one[:, 2:6].copy(), other[:, 2:6].copy(), [0] * len(other)), (len(one), len(other))
        )
        scorer.update(one[:, 1], other[:, 1], np.where(iou >= 0.5, 1 - iou, np.nan))
    summary = motmetrics.metrics.create().compute(
        scorer, metrics=["idf1", "mota", "num_switches", "precision", "recall"]
    )
    return {name: float(column.item()) for name, column in summary.items()}


def true_count(truth: np.ndarray, x: float) -> int:
    paths = (truth[truth[:, 1] == each] for each in np.unique(truth[:, 1]))
    return sum(int(np.diff(rows[:, 2] + rows[:, 4] / 2 > x).sum()) for rows in paths)


def measure(options: argparse.Namespace) -> None:
    truth, work = np.loadtxt(options.truth, delimiter=","), options.work
    truth = truth[truth[:, 6] != 0]
    if not (work / "later").exists():
        write_frames(options.video, truth, work, options.split)
    if not (work / "run").exists():
        official_ext.train("detect", data=work / "data", model_dir=work / "run")
    later = truth[truth[:, 0] > options.split]
    later[:, 0] -= options.split
    for stride in options.strides:
        settings = {
            "line": [(x, 0, x, 10_000) for x in options.lines],
            "frame_rate": float(options.rate),
            "frame_stride": stride,
        }
        output = work / f"stride_{stride}"
        result = official_ext.predict(
            replayed(work, stride), work / "later", output, track=True, pictures=options.pictures, **settings
        )
        found = np.loadtxt(output / "later.tracks.txt", delimiter=",", ndmin=2)
        harness.report(
            stride=stride,
            **scores(later, found, range(1, result.frames * stride + 1, stride)),
            tracks=result.tracks,
            counts=[sum(sum(own.values()) for own in line.values()) for line in result.crossings],
            true_counts=[true_count(later, x) for x in options.lines],
        )


def time_tracking(options: argparse.Namespace) -> None:
    other, lines = official_ext.load_model(options.time), [(x, 0, x, 10_000) for x in options.lines]

    def cpu_ms(is_tracked: bool, pictures: bool) -> float:
        run = replayed(options.work, 1)
        model = dataclasses.replace(run, run_batch=lambda images: other.run_batch(images) and run.run_batch(images))
        with tempfile.TemporaryDirectory() as output:
            started, tracking = time.process_time(), {"track": True, "line": lines} if is_tracked else {}
            result = official_ext.predict(model, options.work / "timed.mp4", output, pictures=pictures, **tracking)
            return 1000 * (time.process_time() - started) / result.frames

    with av.open(str(options.work / "timed.mp4"), "w") as container:
        stream = container.add_stream("h264", rate=options.rate, options={"preset": "veryfast"})
        pictures = list(map(Image.open, sorted((options.work / "later").iterdir())[:TIMED_FRAMES]))
        stream.width, stream.height = pictures[0].size
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode(None))
    cpu_ms(True, True)  # Warms up.
    for draws in (True, False):
        turns = [cpu_ms(is_tracked, draws) for is_tracked in (False, True) * options.rounds]
        plain, tracked = statistics.median(turns[::2]), statistics.median(turns[1::2])
        harness.report(pictures=draws, cpu_ms=plain, tracked_cpu_ms=tracked, ratio=tracked / plain)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("video", type=Path)
    parser.add_argument("truth", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--split", type=int, default=400, help="How many frames the training images are taken from.")
    parser.add_argument("--lines", type=float, nargs="*", default=[], help="The x of each vertical line.")
    parser.add_argument("--strides", type=int, nargs="*", default=[1])
    parser.add_argument("--pictures", action="store_true", help="Also draw the overlay video.")
    parser.add_argument("--time", metavar="MODEL", help="A run or an export, to time on the video.")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with av.open(str(options.video)) as container:
        options.rate = container.streams.video[0].average_rate
    measure(options)
    if options.time:
        time_tracking(options)


if __name__ == "__main__":
    main()
