"""The reader registry, and the example of a reader of one's own."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import yaml

import official_ext
from official_ext import UserError, cli, kinds
from official_ext.common import plugins
from official_ext.common.registry import READERS
from official_ext.config import DatasetConfig, TaskConfig
from official_ext.data import readers
from official_ext.tasks import Task
from tests import tiny
from tests.data.datasets import class_folders, open_dataset
from tests.data.readers.writers import at, encode, flat, load, write

EXAMPLE = Path(__file__).parents[3] / "experiments" / "own_reader" / "reader.py"
VOC = "<annotation><object><name>dog</name><bndbox>{}</bndbox></object></annotation>".format(
    "<xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax>"
)


@pytest.fixture
def register():
    """Registers readers for one test: each gives the image `a.png` of a folder that holds `marker`."""
    official_ext.list_experiments(EXAMPLE)
    before = set(READERS)

    def add(name, label_kinds, make, marker="marker", **attributes):
        def find(self):
            return marker if Path(self.request.location, marker).exists() else None

        def read(self):
            image, classes = f"{self.request.location}/a.png", self.class_index(["x", "y"])
            split = readers.Split(lambda: [readers.Item(image, lambda: make(self, image, classes))], [image])
            return readers.Source(name, {"train": split, "validation": split}, classes.names)

        members = {"label_kinds": label_kinds, "find": find, "read": read, **attributes}
        readers.register(name)(type(name, (readers.Reader,), members))

    yield add
    for name in set(READERS) - before:
        del READERS._entries[name]


def as_y(reader, image, classes):
    return readers.class_example(image, "y", classes)


def json_lines(root):
    for split, labels in {"train": ["cat", "dog", "dog", "cat"], "val": ["dog"]}.items():
        rows = []
        for number, label in enumerate(labels):
            write(root / f"photos/{split}{number}.png", flat(len(split) * 10 + number, width=40, height=20))
            objects = [{"label": label, "mood": "calm", "box": [4, 5, 20, 15]}]
            rows.append(json.dumps({"image": f"photos/{split}{number}.png", "objects": objects}))
        write(root / f"{split}.jsonl", "\n".join(rows))
    return root


@pytest.mark.slow
def test_the_example_serves_a_shipped_task_from_the_command_line(tmp_path):
    data, run = json_lines(tmp_path / "data"), tmp_path / "run"
    settings = tiny.settings("yolo_custom", task__data__path=str(data), task__data__format="json_lines")
    config = write(tmp_path / "tiny.yaml", yaml.safe_dump({**settings, **tiny.EAGER, "trainer.train_steps": 1}))
    arguments = [f"--import={EXAMPLE}", "--experiment=yolo_custom", f"--config_file={config}", f"--model_dir={run}"]
    assert cli.main(["train", *arguments]) == 0
    stored = yaml.safe_load((run / "params.yaml").read_text())["task"]["data"]["format"]
    assert stored == {"type": "json_lines", "label_key": "label"}
    assert json.loads((run / "metadata.json").read_text())["classes"] == ["cat", "dog"]
    assert official_ext.evaluate(run).metrics["num_examples"] == 1


def test_the_example_is_found_by_its_files_and_follows_its_options_and_the_classes(tmp_path, register):
    json_lines(tmp_path / "archive")

    def validation(**changes):
        dataset = open_dataset("yolo_custom", tmp_path, **changes)
        (example,) = pickle.loads(pickle.dumps(dataset["validation"]))
        np.testing.assert_allclose(example["boxes"], [[0.25, 0.1, 0.75, 0.5]])
        return dataset.classes, example["classes"].tolist()

    assert validation() == validation(task__validation_data__stream=True) == (["cat", "dog"], [1])
    assert validation(task__data__classes=["dog", "cat"]) == (["dog", "cat"], [0])
    assert validation(task__data__format="json_lines", task__data__format__label_key="mood") == (["calm"], [0])
    with open(tmp_path / "archive/train.jsonl", "a") as file:
        file.write('\n{"image": "a.png"}\n{"image": "gone.png", "objects": []}')
    problems = [str(problem) for problem in official_ext.check("yolo_custom", data=tmp_path).problems]
    assert len(problems) == 2 and "line 5" in problems[0] and "gone.png" in problems[1]
    with pytest.raises(UserError, match="annotation_file: the reader json_lines does not use it"):
        validation(task__annotation_file="truth.json")


def test_the_format_s_block_is_set_by_name_and_checked(register):
    def block(overrides):
        return official_ext.load_config("yolo_custom", params_override=overrides).task.data.format

    chosen = block("task.data.format=json_lines,task.data.format.label_key=name")
    assert chosen.as_dict() == {"type": "json_lines", "label_key": "name"}
    assert pickle.loads(pickle.dumps(chosen)) == copy.deepcopy(chosen) == chosen
    assert block(["task.data.format=json_lines", "task.data.format=auto"]).as_dict() == {"type": "auto"}
    config = official_ext.load_config("yolo_custom")
    config.task.data.format = "voc"
    assert config.task.data.format.type == "voc"
    with pytest.raises(UserError, match=r"'cocco' is not a registered reader\. Did you mean 'coco'"):
        block("task.data.format=cocco")
    with pytest.raises(UserError, match="Did you mean 'label_key'"):
        block("task.data.format=json_lines,task.data.format.label=name")


def test_a_second_reading_is_named_and_can_be_chosen(tmp_path):
    write(tmp_path / "a.png", flat())
    write(tmp_path / "a.xml", VOC)
    write(tmp_path / "a.txt", "0 0.5 0.5 0.5 0.5")
    write(tmp_path / "classes.txt", "cat")
    source = readers.read(at(tmp_path), [kinds.Boxes()])
    (warning,) = source.warnings
    assert source.classes == ("dog",) and "also be read as yolo" in warning and "task.data.format" in warning
    chosen = readers.read(at(tmp_path, format="yolo"), [kinds.Boxes()])
    assert (chosen.format, chosen.classes, list(chosen.warnings)) == ("yolo", ("cat",), [])
    write(tmp_path / "data.yaml", "train: .")
    assert readers.read(at(tmp_path), [kinds.Boxes()]).format == "yolo"


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        (kinds.Mask(), "auto", r"(?s)no segmentation data.*detection data, voc \(.*a\.xml\).*--experiment=yolo_custom"),
        (kinds.Boxes(), "coco", r"(?s)no coco data.*set task\.data\.format=voc"),
        (kinds.Boxes(), "masks", "masks reads segmentation data.*Choose from: auto, .*coco, "),
        (kinds.Values("age"), "auto", "No registered reader gives"),
    ],
)
def test_data_that_another_reader_would_read_is_named(tmp_path, kind, name, message):
    write(tmp_path / "a.png", flat())
    write(tmp_path / "a.xml", VOC)
    with pytest.raises(UserError, match=message):
        readers.read(at(tmp_path, format=name), [kind])


def test_a_plug_in_goes_before_a_shipped_reader_and_a_tie_is_refused(tmp_path, register):
    class_folders(tmp_path, [1, 1])
    write(tmp_path / "a.png", flat())
    register("first", (kinds.Class(),), as_y)
    assert readers.read(at(tmp_path), [kinds.Class()]).format == "class_folders"
    write(tmp_path / "marker", "")
    assert load(readers.read(at(tmp_path), [kinds.Class()])).each("label") == [1]
    register("second", (kinds.Class(),), as_y)
    with pytest.raises(UserError, match=r"as first \(marker\) or as second \(marker\).*task\.data\.format=first"):
        readers.read(at(tmp_path), [kinds.Class()])


def test_a_plug_in_s_masks_follow_the_task_s_options_and_classes(tmp_path, register):
    def pair(reader, image, classes):
        return readers.mask_example(image, tmp_path / "marker", reader.task_options, ["x", "y"], classes)

    write(tmp_path / "a.png", flat(width=3, height=1))
    write(tmp_path / "marker", encode(np.uint8([[0, 1, 9]])))
    register("pairs", (kinds.Mask(),), pair)
    dataset = open_dataset("icnet_custom", tmp_path, task__ignore_label=9, task__data__classes=["y", "x"])
    assert dataset["train"][0]["mask"].tolist() == [[1, 0, -1]]


def test_a_reader_that_ignores_the_run_s_classes_is_refused(tmp_path, register):
    write(tmp_path / "marker", "")
    register("stubborn", (kinds.Class(),), as_y, class_index=lambda self, names: readers.ClassIndex(names))
    with pytest.raises(UserError, match=r"stubborn numbered its labels by its own classes.*class_index"):
        readers.read(at(tmp_path, classes=("y", "x")), [kinds.Class()])


def test_a_kind_of_one_s_own_is_matched_by_its_fields(tmp_path, register):
    write(tmp_path / "marker", "")
    register("heights", (kinds.Values("height"),), as_y)
    register("ages", (kinds.Class(), kinds.Values("age")), as_y)
    assert readers.read(at(tmp_path), [kinds.Values("age"), kinds.Class()]).format == "ages"


def test_the_manual_s_reader_works(tmp_path, register):
    manual = (EXAMPLE.parents[2] / "docs/extending/readers.md").read_text()
    plugins.load([write(tmp_path / "label_list.py", manual.split("```python")[1].split("```")[0])])
    for number in range(4):
        write(tmp_path / f"data/photos/{number} a.png", flat(number))
    write(tmp_path / "data/labels.txt", "".join(f"photos/{n} a.png {'dog' if n else 'cat'}\n" for n in range(4)))
    found = official_ext.check("vgg16_custom", data=tmp_path / "data")
    assert (found.format, found.splits["train"].class_counts) == ("label_list", {"cat": 1, "dog": 3})


def test_a_task_of_one_s_own_gets_the_shipped_readers_from_its_kinds(tmp_path):
    class Own(Task):
        label_kinds = (kinds.Class(),)
        build_model = postprocess = None

    task = Own(TaskConfig(data=DatasetConfig(path=str(class_folders(tmp_path, [3, 3])))))
    assert task.dataset.classes == ["class0", "class1"] and task.dataset["validation"].summary.top_labels == [0, 1]


def test_spellings_of_one_name_are_one_class_or_warned_of(tmp_path, register):
    objects = [{"label": name, "box": [0, 0, 2, 2]} for name in ("caf\u00e9", "cafe\u0301 ", "Caf\u00e9")]
    write(tmp_path / "train.jsonl", json.dumps({"image": "a.png", "objects": objects}))
    source = readers.read(at(tmp_path), [kinds.Boxes()])
    assert source.classes == ("Caf\u00e9", "caf\u00e9") and "read as two classes" in source.warnings[0]


def test_a_wrong_registration_is_refused(register):
    with pytest.raises(UserError, match="must declare its labels"):
        register("unlabelled", (kinds.Class,), as_y)
    with pytest.raises(UserError, match="'coco' is already registered"):
        register("coco", (kinds.Boxes(),), as_y)
    with pytest.raises(UserError, match="a default for each field"):
        readers.register("needy", dataclasses.make_dataclass("Needy", ["column"]))(READERS["voc"].part)
