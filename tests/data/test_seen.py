"""Groups stay on one side, and no score is taken on what a model, or its starting weights, learned from."""

import collections
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from scipy import stats

import official_ext
from official_ext import UserError
from official_ext.data import checks, examples
from official_ext.data.images import decoding
from official_ext.data.splits import record as splits_record
from official_ext.data.splits.record import History, Record
from official_ext.training import models, seen, trained
from official_ext.training.run_directory import RunDirectory
from tests import tiny
from tests.data.datasets import open_dataset
from tests.data.readers.writers import encode, write, write_records

EXPERIMENT = "vgg16_custom"


def picture(number):
    return encode(np.random.default_rng(number).integers(0, 256, (16, 16, 3), np.uint8))


def folders(root, numbers):
    """The names say nothing of which pictures belong together."""
    for number in numbers:
        write(root / "ab"[number % 2] / f"{name_of(number)}.png", picture(number))
    return root


def name_of(number):
    return "".join(np.random.default_rng(number).choice(list("klmnopqrstuvwxyz"), 8))


def stems(dataset, split="validation"):
    return {Path(name).stem for name in dataset[split].summary.names}


def started_from(record, data, **changes):
    dataset = open_dataset(EXPERIMENT, data, **changes)
    dataset.divide(history=History(lambda: Record.from_bytes(record.to_bytes(), "seen.npz")))
    return dataset


def scored(run, data=None, split=None):
    config = official_ext.load_config(config_file=run / "params.yaml", data=data)
    task = models.make_task(config).for_stored_run(RunDirectory(run).read_metadata())
    return task.with_history(seen.own_history(RunDirectory(run), config)).for_scoring(split).dataset


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("first")
    tiny.train(
        EXPERIMENT, root / "run", task__data__path=str(folders(root / "data", range(40))), trainer__train_steps=1
    )
    return root / "run", root / "data"


def held_out(run):
    return {Path(name).stem for name in (run / "held_out.txt").read_text().splitlines()}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("layout", ["folders", "records"])
def test_identical_images_are_held_out_together(tmp_path, layout, stream):
    rows = [(number, copy) for copy in range(3) for number in range(30)]
    if layout == "records":
        records = [{"image/encoded": picture(number), "image/class/label": [number % 2]} for number, _ in rows]
        write_records(tmp_path / "all.tfrecord", records)
    for number, copy in rows if layout == "folders" else ():
        write(tmp_path / "ab"[number % 2] / f"{name_of(100 * copy + number)}.png", picture(number))
    dataset = open_dataset(EXPERIMENT, tmp_path, task__train_data__stream=stream)
    train, validation = ({each["image"].tobytes() for each in dataset[name].sample(90)} for name in dataset.splits)
    assert (
        not train & validation and len(train | validation) == 30 and len(dataset["validation"]) == 3 * len(validation)
    )
    assert np.bincount(dataset.groups("validation")).tolist() == [3] * len(validation)
    assert checks.examine(dataset).groups and not dataset.seen("validation").any()


def test_the_accuracy_on_augmented_copies_holds_on_new_photographs(shared_data, tmp_path):
    photographs = collections.defaultdict(list)
    with tarfile.open(shared_data / "cifar10.tar.gz") as archive:
        for member in archive:
            if (label := Path(member.name).parent.name) in ("cat", "dog") and member.name.endswith(".png"):
                photographs[label].append(np.array(Image.open(archive.extractfile(member)).convert("RGB")))
    rng = np.random.default_rng(0)
    for label, own in photographs.items():
        for image in own[:100]:
            image = np.array(Image.fromarray(image).resize((96, 96), Image.Resampling.BICUBIC))
            for _ in range(3):
                (top, left), step = rng.integers(0, 8, 2), rng.choice([1, -1])
                copy = (image[top : top + 88, left : left + 88][:, ::step] * rng.uniform(0.8, 1.2)).clip(0, 255)
                write(tmp_path / label / f"{name_of(rng.integers(2**40))}.jpg", encode(copy.astype(np.uint8), "JPEG"))

    def features(pictures):
        small = np.float32([np.array(Image.fromarray(each).resize((8, 8), Image.Resampling.BOX)) for each in pictures])
        return stats.zscore((small + small[:, :, ::-1]).reshape(len(small), -1), axis=1)

    def interval_and_truth(**changes):
        """Of the nearest neighbour, which knows its training images by heart."""
        dataset = open_dataset(EXPERIMENT, tmp_path, **changes)
        train, validation = (list(dataset[name].sample(600)) for name in ("train", "validation"))
        known, labels = features(each["image"] for each in train), np.array([each["label"] for each in train])

        def accuracy(pictures, truth):
            return np.mean(labels[(features(pictures) @ known.T).argmax(axis=1)] == truth)

        reported = accuracy([each["image"] for each in validation], [each["label"] for each in validation])
        count = len(set(dataset.groups("validation")))
        new = accuracy([*photographs["cat"][100:], *photographs["dog"][100:]], np.repeat([0, 1], 1100))
        return stats.binomtest(round(reported * count), count).proportion_ci(), new

    draws = [interval_and_truth(task__data__holdout_seed=seed) for seed in range(10)]
    assert sum(low < truth < high for (low, high), truth in draws) >= 8
    (low, _), truth = interval_and_truth(task__data__holdout_groups=False)
    assert truth < low


def test_an_image_is_decoded_once(tmp_path, monkeypatch):
    decoded, read = collections.Counter(), decoding.read_image
    monkeypatch.setattr(decoding, "read_image", lambda path: decoded.update([path]) or read(path))
    checks.examine(open_dataset(EXPERIMENT, folders(tmp_path, range(30))))
    assert list(decoded.values()) == [1] * 30


@pytest.mark.parametrize("layout", ["pattern", "class table", "box table", "table beside folders"])
def test_the_users_groups_are_held_out_whole(tmp_path, layout):
    patients = {f"{name_of(number)}": f"p{number // 4}" for number in range(80)}
    rows = []
    for number, (name, patient) in enumerate(patients.items()):
        label = "ab"[number % 2]
        folder = {"pattern": f"{label}/{patient}-", "table beside folders": f"{label}/"}.get(layout, "images/")
        write(tmp_path / f"{folder}{name}.png", picture(number))
        rows.append(
            {"class table": f"{name}.png,{label}", "box table": f"{name}.png,{label},1,1,9,9"}.get(layout, name)
        )
    header = {"class table": "image,label", "box table": "filename,class,xmin,ymin,xmax,ymax"}.get(layout, "image_id")
    if layout != "pattern":
        lines = [f"{header},Patient ID", *map(",".join, zip(rows, patients.values(), strict=True))]
        write(tmp_path / "table.csv", "\n".join(lines))
    settings = {"task__data__group": r"^./(p\d+)-" if layout == "pattern" else "patient_id"}
    settings |= {"task__data__format": "class_folders"} if layout == "table beside folders" else {}
    dataset = open_dataset("yolo_custom" if layout == "box table" else EXPERIMENT, tmp_path, **settings)
    train, validation = ({patients[stem[-8:]] for stem in stems(dataset, name)} for name in ("train", "validation"))
    assert (len(train), len(validation), len(dataset["validation"])) == (18, 2, 8)


@pytest.mark.parametrize(
    ("group", "message"),
    [("patient", "not a column of any table"), ("(p", "nor a regular expression"), (r"(\d{9})", "captures nothing")],
)
def test_a_group_that_names_nothing_is_refused(tmp_path, group, message):
    with pytest.raises(UserError, match=f"task.data.group: .*{message}"):
        official_ext.check(EXPERIMENT, data=folders(tmp_path, range(4)), params_override={"task.data.group": group})


def test_the_users_own_splits_are_kept_and_what_they_share_is_said(tmp_path):
    folders(tmp_path / "train", range(10))
    folders(tmp_path / "val", range(8, 14))
    folders(tmp_path / "test", range(13, 16))
    dataset = open_dataset(EXPERIMENT, tmp_path)
    warnings = "\n".join(checks.examine(dataset).warnings)
    assert "2 of the 6 validation examples are training" in warnings and "1 of the 3 test examples" in warnings
    names = np.array([Path(name).stem for name in dataset["validation"].summary.names])
    assert set(names[dataset.seen("validation")]) == {name_of(8), name_of(9)}


def test_one_group_is_cut_into_stretches(tmp_path):
    for number in range(100):
        write(tmp_path / f"{number // 50}/p1-{number:03}{name_of(number)}.png", picture(number))
    dataset = open_dataset(EXPERIMENT, tmp_path, task__data__group="(p1)")
    held = sorted(int(stem[3:6]) for stem in stems(dataset))
    assert len(held) == 10 and (np.diff(held) > 1).sum() <= 1 and not dataset.seen("validation").any()


@pytest.mark.parametrize("by_name", [False, True])
def test_no_file_changes_sides_through_the_generations(tmp_path, monkeypatch, by_name):
    monkeypatch.setattr(splits_record, "MAX_SCANNED", 10)
    monkeypatch.setattr(examples, "STREAM_SAMPLE", 1000)
    data, record, sides = folders(tmp_path / "0", range(40)), Record(), {}
    for generation in range(1, 5):
        dataset = started_from(record, data, task__data__holdout_seed=generation, task__train_data__stream=by_name)
        now = {stem: name for name in ("train", "validation") for stem in stems(dataset, name)}
        assert all(now[stem] == sides[stem] for stem in now.keys() & sides) and not dataset.seen("validation").any()
        sides, record = {**sides, **now}, dataset.division.record_to_store()
        assert record.knows_names == by_name
        data = shutil.copytree(data, tmp_path / str(generation))
        for stem in (min(stems(dataset)), min(stems(dataset, "train"))):
            path = next(data.glob(f"*/{stem}.png"))
            path.rename(data / "ba"["ab".index(path.parent.name)] / path.name)
        if generation == 1:  # They come back two generations later.
            for path in sorted(data.glob("a/*"))[::2]:
                path.unlink()
        folders(data, range(30 + 10 * generation, 40 + 10 * generation))
        for path in (tmp_path / "0").glob("a/*") if generation == 3 else ():
            if not any(data.glob(f"*/{path.name}")):
                shutil.copy(path, data / "a")
    assert 6 <= list(sides.values()).count("validation") <= 12


def test_weights_that_learned_from_every_image_leave_nothing_to_hold_out(tmp_path):
    folders(tmp_path / "train", range(10))
    folders(tmp_path / "val", range(10, 12))
    record = open_dataset(EXPERIMENT, tmp_path).division.record_to_store()
    with pytest.raises(UserError, match="starting weights learned from all of these images"):
        checks.require_usable(started_from(record, tmp_path / "train"), ["train", "validation"], False)
    grown = started_from(record, folders(tmp_path / "train", range(20, 22)))
    assert len(stems(grown)) == 1 and stems(grown) < {name_of(20), name_of(21)}


def as_format_2(run, data, root):
    """A run that drew its share by position, and kept only the list."""
    run, data = shutil.copytree(run, root / "old"), shutil.copytree(data, root / "old_data")
    (run / "seen.npz").unlink()
    params, metadata = (
        yaml.safe_load((run / "params.yaml").read_text()),
        json.loads((run / "metadata.json").read_text()),
    )
    del params["task"]["data"]["holdout_groups"]
    params["task"]["data"]["path"] = str(data)
    (run / "params.yaml").write_text(yaml.safe_dump({**params, "format_version": 2}))
    dataset = open_dataset(EXPERIMENT, data, task__data__holdout_groups=False)
    metadata["data_fingerprint"] = {name: dataset[name].summary.fingerprint for name in dataset.splits}
    (run / "metadata.json").write_text(json.dumps({**metadata, "format_version": 2}))
    (run / "held_out.txt").write_text("".join(f"{name}\n" for name in dataset["validation"].summary.names))
    return run, data


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_a_changed_copy_is_scored_on_what_the_model_has_not_seen(first, tmp_path, version):
    run, data = first if version == 3 else as_format_2(*first, tmp_path)
    held, copy = held_out(run), folders(shutil.copytree(data, tmp_path / "copy"), [99])
    path = next(copy.glob(f"a/{min(stem for stem in held if any(copy.glob(f'a/{stem}.png')))}.png"))
    path.rename(copy / "b" / path.name)
    shutil.copy(next(path for path in copy.glob("a/*") if path.stem not in held), copy / "a/again.png")
    assert stems(scored(run, copy)) == held | {name_of(99)}
    assert len(scored(run, copy, "train")["validation"]) == 37
    assert len(scored(run, folders(tmp_path / "other", range(50, 56)))["validation"]) == 6
    if version == 2:  # With its own data changed, and then gone.
        (data / "a" / path.name).rename(data / "b" / path.name)
        assert stems(scored(run)) == held
        shutil.rmtree(data)
        assert stems(scored(run, copy)) == held
    write(copy / "b" / path.name, b"broken")
    if version == 3:
        with pytest.raises(UserError, match=path.name):
            scored(run, copy)


def test_a_held_out_file_that_is_saved_again_stays_in_the_score(tmp_path):
    dataset = open_dataset(EXPERIMENT, folders(tmp_path, range(20)))
    record, names = dataset.division.record_to_store(), dataset["validation"].summary.names
    write(Path(names[0]), picture(99))
    again = open_dataset(EXPERIMENT, folders(tmp_path, [30]))
    again.divide(history=History(lambda: record, is_own=True))
    again.score_on(None)
    assert again["validation"].summary.names == names


@pytest.mark.slow
def test_training_images_alone_are_scored_only_on_request(first, tmp_path):
    run, data = first
    for path in shutil.copytree(data, tmp_path / "copy").glob("*/*"):
        if path.stem in held_out(run):
            path.unlink()
    with pytest.raises(UserError, match=r"learned from all of these images.*--split=train"):
        official_ext.evaluate(run, data=tmp_path / "copy")
    model = trained.load(RunDirectory(run), data=tmp_path / "copy")
    model.open_data("train")
    model.require_unseen()
    assert len(model.task.dataset["validation"]) == 36


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, 3])
def test_going_on_from_a_run_keeps_its_share(first, tmp_path, version):
    run, data = first if version == 3 else as_format_2(*first, tmp_path)
    grown, new = folders(shutil.copytree(data, tmp_path / "grown"), range(40, 45)), set(map(name_of, range(40, 45)))
    options = {"config_file": run / "params.yaml", "data": grown, "init": run, "model_dir": tmp_path / "second"}
    official_ext.train(**options)
    assert held_out(tmp_path / "second") - new == held_out(run)
    assert stems(scored(tmp_path / "second", data)) == held_out(run)
