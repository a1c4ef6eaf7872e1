import threading

import numpy as np
import pytest

import official_ext
from official_ext.inference.predictor import Predictor
from official_ext.inference.writers import Results
from tests.inference.test_video import table, write_video
from tests.serving import helpers

PATIENCE_S = 20


def inputs_in(folder, sort):
    if sort == "video":
        write_video(folder / "a.mov", 6)
    for number in range(6 * (sort == "images")):
        helpers.save(folder / f"{number}.png", helpers.blocks(20, 20, number))
    return folder


def classifier(run_batch):
    return Predictor(run_batch, helpers.model_of(helpers.mean_color).metadata)


@pytest.mark.parametrize("sort", ["images", "video"])
def test_decoding_the_model_and_writing_are_at_work_at_once(sort, tmp_path, monkeypatch):
    meeting = threading.Barrier(3, timeout=PATIENCE_S)

    def meeting_at(turn, function):
        turns = iter(range(1, 100))

        def call(*args):
            if next(turns) == turn:
                meeting.wait()
            return function(*args)

        return call

    monkeypatch.setattr(Predictor, "read", meeting_at(6, Predictor.read))
    monkeypatch.setattr(Results, "add", meeting_at(1, Results.add))
    model = classifier(meeting_at(2, helpers.mean_color))
    official_ext.predict(model, inputs_in(tmp_path / "in", sort), tmp_path / "out", batch_size=2)
    places = [row["frame"] if sort == "video" else row["file_name"][0] for row in table(tmp_path / "out")]
    assert places == list("012345")


@pytest.mark.parametrize("sort", ["images", "video"])
@pytest.mark.parametrize(("stage", "error"), [("read", MemoryError), ("model", KeyboardInterrupt), ("add", OSError)])
def test_a_failure_at_any_stage_reaches_the_caller_and_leaves_no_thread_or_table(
    sort, stage, error, tmp_path, monkeypatch
):
    calls = []

    def failing(function):
        def call(*args):
            calls.append(None)
            if len(calls) == 3:
                raise error
            return function(*args)

        return call

    if owner := {"read": Predictor, "add": Results}.get(stage):
        monkeypatch.setattr(owner, stage, failing(getattr(owner, stage)))
    model = classifier(helpers.mean_color if owner else failing(helpers.mean_color))
    with pytest.raises(error):
        official_ext.predict(model, inputs_in(tmp_path / "in", sort), tmp_path / "out", batch_size=1)
    assert stage == "read" or len(calls) == 3
    assert not [each for each in threading.enumerate() if each.name.startswith("predict-")]
    assert all(path.suffix == ".jpg" or "manifest" in path.name for path in (tmp_path / "out").glob("[!.]*"))


def test_rows_and_problems_keep_the_order_of_the_files(tmp_path):
    for name in "acf":
        helpers.save(tmp_path / f"in/{name}.png", np.zeros((8, 8, 3), np.uint8))
    write_video(tmp_path / "in/d.mov", 2)
    for name in ("b.png", "e.mov", "g.png"):
        (tmp_path / "in" / name).write_text("broken")
    result = official_ext.predict(classifier(helpers.mean_color), tmp_path / "in", tmp_path / "out")
    assert [row["file_name"][0] for row in table(tmp_path / "out")] == list("acddf")
    assert [problem.file[-5] for problem in result.problems] == list("beg")
