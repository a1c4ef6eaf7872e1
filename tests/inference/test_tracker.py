"""The tracker and the line counter, on detections that a script gives."""

import gc
import itertools
import tracemalloc
import weakref
from pathlib import Path

import motmetrics
import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

import official_ext
from official_ext.inference.tracking import lines
from tests.serving.helpers import model_of

SIDE, ROWS = 1000, 40
BLANK = np.zeros((SIDE, SIDE, 3), np.uint8)


def scripted(script, threshold=0.5):
    """A detector that gives the script's frames in turn. Each lists (left, top, width, height, score, class)."""
    frames = itertools.chain([[]], script)

    def run(images):
        given = np.reshape(next(frames), (-1, 6))
        rows = np.pad(given, [(0, ROWS - len(given)), (0, 0)]).astype(np.float32)[None]
        boxes = np.concatenate([rows[..., 1::-1], rows[..., 1::-1] + rows[..., 3:1:-1]], axis=2) / SIDE
        outputs = {"detection_boxes": boxes, "detection_scores": rows[..., 4], "detection_classes": rows[..., 5]}
        return {**outputs, "num_detections": np.int32([len(given)])}

    return model_of(run, best_threshold=threshold, network_input_size=None)


def follow(script, threshold=0.5, times=None, **options):
    frames = [(time, BLANK) for time in times] if times else [BLANK] * len(script)
    return list(official_ext.track(scripted(script, threshold), frames, **options))


def ids(script, **options):
    return [frame.objects["track_id"].tolist() for frame in follow(script, **options)]


def at(x, y=500, score=0.9, label=0, side=40):
    return x - side / 2, y - side / 2, side, side, score, label


@pytest.mark.parametrize(("stride", "least"), [(1, 0.8), (5, 0.7)])
@pytest.mark.parametrize("name", ["TUD-Campus", "TUD-Stadtmitte"])
def test_real_paths_with_noise_by_motmetrics(name, stride, least):
    truth = np.loadtxt(Path(motmetrics.__file__).parent / "data" / name / "gt.txt", delimiter=",")
    truth[:, 2:4] += 100
    frames, random, script = (
        [truth[truth[:, 0] == n] for n in np.unique(truth[:, 0])[::stride]],
        np.random.default_rng(0),
        [],
    )
    for rows in frames:
        boxes = rows[:, 2:6] + random.normal(0, 0.04, (len(rows), 4)) * rows[:, [4, 5, 4, 5]]
        scores = random.choice([0.9, 0.3, 0.01], len(rows), p=[0.75, 0.2, 0.05])
        false = (*random.uniform(0, 800, 2), 50, 150, random.uniform(0, 0.7), 0)
        script.append(random.permutation([*np.column_stack([boxes, scores, 0 * scores]), false]))
    scorer = motmetrics.MOTAccumulator(auto_id=True)
    for rows, frame in zip(frames, follow(script, frame_rate=25 / stride), strict=True):
        top, left, bottom, right = frame.objects["boxes"].T.astype(float) * SIDE
        found = np.column_stack([left, top, right - left, bottom - top])
        iou = np.reshape(coco_masks.iou(rows[:, 2:6].copy(), found, [0] * len(found)), (len(rows), len(found)))
        scorer.update(rows[:, 1], frame.objects["track_id"], np.where(iou >= 0.5, 1 - iou, np.nan))
    assert motmetrics.metrics.create().compute(scorer, metrics=["idf1"])["idf1"].item() > least


@pytest.mark.parametrize("threshold", [0.08, 0.8])
def test_a_weak_detection_continues_a_track_and_starts_none(threshold):
    shares = [1.1, 1.1, 0.5, 0.3, 0.2, 1.1]
    script = [
        [at(100 + 5 * n, score=share * threshold), at(700, score=0.9 * threshold)] for n, share in enumerate(shares)
    ]
    assert ids(script, threshold=threshold) == [[1], [1], [1], [1], [], [1]]


def test_a_detection_in_one_frame_gets_no_id():
    assert ids([[], [at(100)], [], [at(700)], [at(700, score=0.3)], [at(700)]]) == [[], [], [], [], [], [1]]


@pytest.mark.parametrize("rate", [5, 60])
@pytest.mark.parametrize(("seconds", "last"), [(1.6, 1), (2.4, 2)])
def test_a_hidden_object_keeps_its_id_for_two_seconds_at_any_rate(rate, seconds, last):
    times = np.arange(4 * rate) / rate
    script = [[] if 1 <= time < 1 + seconds else [at(100 + 150 * time)] for time in times]
    assert ids(script, frame_rate=rate)[-1] == [last]


def test_dropped_frames_move_the_prediction():
    """After the gap, each is where the other was."""
    times = [0, 0.1, 0.2, 0.3, 1.3, 1.4]
    script = [[at(100 + 100 * time), at(260 - 100 * time, 505)] for time in times]
    assert ids(script, times=times) == [[1, 2]] * 6


@pytest.mark.parametrize("rate", [1 / 60, 30])
def test_objects_that_move_further_than_their_size(rate):
    assert ids([[at(100 + 70 * n), at(900 - 70 * n, 700)] for n in range(8)], frame_rate=rate) == [[1, 2]] * 8


def test_a_class_that_flickers_is_outvoted_and_two_classes_on_one_spot_stay_apart():
    frames = follow([[at(100, label=label)] for label in (1, 1, 1, 2, 1, 2)])
    assert {(*frame.objects["track_id"], *frame.objects["classes"]) for frame in frames} == {(1, 1)}
    script = [[at(100 + 3 * (n % 2), label=0), at(103 - 3 * (n % 2), label=1)] for n in range(6)]
    assert ids(script) == [[1, 2]] * 6


def test_colours_tell_apart_two_objects_that_meet_and_turn_back():
    places = [(500 - gap, 500 + gap) for gap in (60, 50, 40, 30, 8)]
    frames = [BLANK.copy() for _ in places]
    for frame, (one, other) in zip(frames, places, strict=True):
        frame[480:520, one - 8 : one + 8, 0] = frame[480:520, other - 8 : other + 8, 2] = 200
    script, times = [list(map(at, pair)) for pair in places], [0, 0.1, 0.2, 0.3, 0.68]
    *_, last = official_ext.track(scripted(script), zip(times, frames, strict=True))
    assert last.objects["track_id"].tolist() == [1, 2] and ids(script, times=times)[-1] == [2, 1]


def test_an_object_that_comes_in_where_another_left_is_a_new_one():
    assert ids([[at(x)] if x else [] for x in (940, 960, 980, *[0] * 10, 985, 975)])[-1] == [2]


def test_boxes_with_no_area_or_no_value_do_no_harm():
    assert ids([[(5, 5, 0, 0, 0.9, 0), (np.nan, 1, 1, 1, 0.9, 0), at(500)]] * 3) == [[1, 2]] * 3


def test_lingering_on_a_line_counts_once_and_going_back_counts_again():
    places = [460, 480, *[496, 504] * 10, 520, 540, 520, 499, 480]
    frames = follow([[at(x)] for x in places], line="500,0,500,1000")
    assert [each for frame in frames for each in frame.crossings] == [
        (21, 0, 1, "red", "right"),
        (25, 0, 1, "red", "left"),
    ]
    assert frames[21].counts == [{"left": {}, "right": {}}] and frames[-1].counts == [
        {"left": {"red": 1}, "right": {"red": 1}}
    ]


def test_a_crossing_counts_while_the_object_is_hidden_or_has_no_id_yet():
    script = [[at(x)] if x else [] for x in (0, 290, 320, 350, 380, 0, 0, 0, 500)]
    frames = follow(script, line=[(300, 0, 300, 999), (440, 999, 440, 0), (440, 0, 440, 400)])
    assert [each[:2] for frame in frames for each in frame.crossings] == [(2, 0), (8, 1)]


POINTS = st.tuples(st.integers(0, 50), st.integers(0, 50))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(POINTS, POINTS, st.lists(POINTS, min_size=2, max_size=8))
def test_a_point_crosses_where_shapely_says(start, end, path):
    if np.hypot(*np.subtract(start, end)) < 2:
        return
    path = [(x + 0.1 * np.sqrt(2 + n) * np.pi, y + 0.01 * np.e * (n + 1)) for n, (x, y) in enumerate(path)]
    (line,), segment = lines.parse([*start, *end]), shapely.LineString([start, end])
    side = lines.Side(line, path[0])
    for step in map(shapely.LineString, itertools.pairwise(path)):
        passage = side.move(point := step.coords[1], 0, 0, 0)
        assert bool(passage) == step.crosses(segment)
        if passage:
            across, down = np.subtract(end, start)
            ray = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}[passage.direction]
            assert (abs(down) >= abs(across)) == bool(ray[0])
            assert np.dot(np.subtract(point, start), (down, -across)) * np.dot(ray, (down, -across)) > 0


@pytest.mark.parametrize(
    "line", ["1,2,3", "a,b,c,d", "", "5,5,5,5", "0.5,0,0.5,1", "nan,0,9,9", "0,0,inf,9", 7, [1, 2, 3], [[1, 2], [3, 4]]]
)
def test_a_bad_line_is_refused_before_the_model_is_loaded(line):
    with pytest.raises(official_ext.UserError, match=r"--line: .* x1,y1,x2,y2, in pixels"):
        official_ext.track("no such run", [], line=line)


def test_the_generator_takes_one_frame_at_a_time_and_keeps_none():
    taken = []

    def camera():
        while True:
            image = np.zeros((8, 8, 3), np.uint8)
            taken.append(weakref.ref(image))
            yield image

    for frame in itertools.islice(official_ext.track(scripted(itertools.repeat([at(500, side=400)])), camera()), 5):
        assert len(taken) == frame.number + 1 and not any(each() is not None for each in taken[:-1])


def test_memory_stays_flat_while_objects_come_and_go():
    script = ([at(100 + 20 * (n % 3), 100 + 200 * (n // 3 % 5))] for n in itertools.count())
    frames = official_ext.track(scripted(script), itertools.repeat(BLANK[:100, :100]), line="11,0,11,99", frame_rate=2)

    def held_after(count):
        last = [frame.objects["track_id"].tolist() for frame in itertools.islice(frames, count)][-1]
        gc.collect()
        return tracemalloc.get_traced_memory()[0], last[0]

    held_after(3)
    tracemalloc.start()
    try:
        (early, _), (late, last_id) = held_after(30), held_after(150)
    finally:
        tracemalloc.stop()
    assert last_id > 50 and late - early < 15_000
