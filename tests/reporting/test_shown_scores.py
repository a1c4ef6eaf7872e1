"""What is said beside a score, in train's closing lines, eval and the report, on data whose splits share pictures."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import official_ext
from official_ext import cli
from tests import tiny


def write_data(folder):
    """Validation has 8 new images of `a`, 2 of `rare`, and 3 files that are also in the training split."""
    rng = np.random.default_rng(0)
    for split, name, count in (("train", "a", 6), ("train", "rare", 4), ("val", "a", 8), ("val", "rare", 2)):
        (folder / split / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 256, (32, 32, 3), np.uint8)
            Image.fromarray(pixels).save(folder / split / name / f"{split}{name}{'xyzuvwst'[index]}.png")
    for path in sorted((folder / "train" / "a").iterdir())[:3]:
        shutil.copy(path, folder / "val" / "a" / f"z{path.name}")
    return folder


def test_the_unseen_score_and_a_class_with_too_few_examples_are_shown_everywhere(tmp_path, capsys):
    data, run = write_data(tmp_path / "data"), tmp_path / "run"
    settings = tiny.settings("vgg16_custom", task__data__path=str(data), tracking__report=True)
    command = ["train", "--experiment=vgg16_custom", f"--model_dir={run}", f"--params_override={json.dumps(settings)}"]
    assert cli.main(command) == 0
    closing = capsys.readouterr().out
    assert cli.main(["eval", str(run)]) == 0
    for text in (closing, capsys.readouterr().out):
        assert re.search(r"num_examples +13 +10\n", text) and "learned from 3 of the 13" in text
        assert re.search(r"  accuracy( +[\d.]+  \([\d.]+ to [\d.]+\)){2}\n", text)
        assert "too few to score" in re.search("accuracy/rare.*", text)[0]
        assert "too few" not in re.search("accuracy/a.*", text)[0]

    output = tmp_path / "scored"
    batches = "--params_override=task.validation_data.global_batch_size=3"
    assert cli.main(["eval", str(run), "--json", f"--output={output}", batches]) == 0
    printed, stored = json.loads(capsys.readouterr().out), json.loads((output / "scores.json").read_text())
    assert printed.items() <= stored.items() and printed["too_few_to_score"] == {"rare": 2}
    rows = [line.split(",") for line in (output / "examples.csv").read_text().splitlines()[1:]]
    right = sum(int(row[3]) for row in rows if "ztrain" not in row[0])
    unseen = printed["unseen"]
    assert (unseen["num_examples"], unseen["accuracy"]) == (10, right / 10)
    assert unseen["intervals"]["accuracy"] == pytest.approx(stats.binomtest(right, 10).proportion_ci(), abs=0.04)
    assert "{:.4f} to {:.4f}".format(*unseen["intervals"]["accuracy"]) in closing

    both = official_ext.report(
        [run, shutil.copytree(run, tmp_path / "other")], output=tmp_path / "both.html"
    ).read_text()
    page = (run / "report.html").read_text()
    assert "on the 10 unseen examples" in page and "on 10 unseen" in both and "accuracy, on unseen examples" in both
    for text in (page, both):
        assert "too few to score" in text and "{:.4f} to {:.4f}".format(*unseen["intervals"]["accuracy"]) in text
