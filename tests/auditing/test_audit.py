"""`audit` and `eval --output`, from a run to their files."""

import csv
import json
import shutil

import cv2
import numpy as np
import pytest
from lxml import html
from PIL import Image

import official_ext
from official_ext.auditing import ranking
from official_ext.cli import main
from official_ext.training import models
from tests import tiny

ODD_NAME = '<b>x&,"y.png'


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def photograph(seed):
    blocks = np.random.default_rng(seed).integers(0, 200, (9, 12, 3), np.uint8)
    return cv2.resize(blocks, (120, 90), interpolation=cv2.INTER_CUBIC)


@pytest.fixture
def classified(tiny_run, tmp_path, monkeypatch):
    """A classifier, and data in the working directory whose first test image is a mirrored training image."""
    run = tiny_run("classify")
    classes = json.loads((run / "metadata.json").read_text())["classes"]
    for seed in range(24):
        folder = tmp_path / "=data" / ("train", "test")[seed % 2] / classes[seed % len(classes)]
        folder.mkdir(parents=True, exist_ok=True)
        image = photograph(seed) if seed != 1 else photograph(0)[::2, ::-2]
        Image.fromarray(image).save(folder / (ODD_NAME if seed == 1 else f"{seed}.png"))
    monkeypatch.chdir(tmp_path)
    return run, classes


def test_an_audit_ranks_every_example_names_duplicates_and_replaces_only_its_own_files(classified, tmp_path, capsys):
    run, classes = classified
    command = ["audit", str(run), "--data==data", "--output=out"]
    assert main([*command, "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out).items()
        >= {"split": "test", "num_examples": 12, "num_duplicates": 1}.items()
    )
    rows, (pair,) = rows_of("out/suspects.csv"), rows_of("out/duplicates.csv")
    assert list(rows[0]) == ["file_name", "score", "reason"] and len({row["file_name"] for row in rows}) == 12
    assert (scores := [float(row["score"]) for row in rows]) == sorted(scores, reverse=True)
    assert not [cell for row in (*rows, pair) for cell in row.values() if cell.startswith("=")]
    assert pair["file_name"].endswith(ODD_NAME) and pair["duplicate_of"].endswith(f"train/{classes[0]}/0.png")
    (own,) = (row for row in rows if row["file_name"] == pair["file_name"])
    assert own["reason"].endswith("0.png in the train split, mirrored or turned") and float(own["score"]) >= 0.5
    page = html.parse("out/suspects.html")
    assert page.xpath("//*[@id='duplicates']//bdi/text()")[0].endswith(ODD_NAME)
    assert len(page.xpath("//*[@id='suspects']//figure")) == sum("wrong class" in row["reason"] for row in rows) > 0

    result = official_ext.audit(run, "out", data="=data", split="train", duplicates=False, top=1)
    assert all("/train/" in each.file_name for each in result.suspects) and result.num_duplicates is None
    assert not (tmp_path / "out/duplicates.csv").exists()
    (tmp_path / "out/suspects.csv").write_text("my notes")
    assert main(command) == 2 and "suspects.csv, which `audit` did not write" in capsys.readouterr().err
    assert (tmp_path / "out/suspects.csv").read_text() == "my notes"


def test_the_two_sides_of_a_held_out_split_are_compared(classified, tmp_path):
    shutil.rmtree(tmp_path / "=data/test")
    for path in (tmp_path / "=data").rglob("*.png"):
        Image.fromarray(photograph(0)).save(path)
    settings = tiny.settings("vgg16_custom", task__data__path="=data")
    dataset = models.make_task(official_ext.load_config("vgg16_custom", params_override=settings)).dataset
    found = ranking.find_duplicates(dataset, "validation")
    assert len(found) == len(dataset["validation"]) > 0
    assert {each.item.name for each in found.values()} <= set(dataset["train"].summary.names)


def test_eval_writes_each_examples_result(classified):
    run, _ = classified
    evaluation = official_ext.evaluate(run, data="=data", output="out")
    rows, model = rows_of("out/examples.csv"), official_ext.load_model(run)
    assert np.mean([int(row["correct"]) for row in rows]) == evaluation.metrics["accuracy"] and len(rows) == 12
    for row in rows[:3]:
        probs = model(path := row["file_name"].removeprefix("'"))["probs"]
        assert (row["label"], row["predicted"]) == (path.split("/")[-2], model.classes[probs.argmax()])
        assert float(row["score"]) == pytest.approx(probs.max(), abs=1e-4)
    with open("out/scores.json") as file:
        assert json.load(file)["intervals"] == evaluation.intervals != {}


@pytest.mark.parametrize("experiment", ["fcn_land_cover", "yolo_custom", "own_task"])
def test_every_task_can_be_audited(experiment, tiny_run, tmp_path):
    result = official_ext.audit(tiny_run(experiment), tmp_path, split="train", top=2)
    assert len(result.suspects) == 20 and len({each.score for each in result.suspects}) > 1
    doubted = sum(each.reason != "nothing unusual" for each in result.suspects)
    assert len(html.parse(result.page).xpath("//*[@id='suspects']//figure")) == min(doubted, 2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"top": -1}, "--top"), ({"split": "all"}, "--split"), ({"output": __file__}, "not a folder"), ({}, "no run")],
)
def test_bad_arguments_are_refused_before_anything_is_made(keywords, message, tmp_path):
    with pytest.raises(official_ext.UserError, match=message):
        official_ext.audit(tmp_path / "run", **{"output": tmp_path / "out", **keywords})
    assert not list(tmp_path.iterdir())
