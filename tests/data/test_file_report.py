"""Every file under --data is used, ignored, or left out with a reason."""

import json
import os

import numpy as np
import pytest

import official_ext
from official_ext import cli
from official_ext.data import file_report
from official_ext.data.source import Source, Split
from tests.data.readers.writers import JUNK, encode, flat, junk, write


def pairs(root, *names):
    for number, name in enumerate(names):
        write(root / f"images/{name}.png", flat(number, 2, 1))
        write(root / f"masks/{name}.png", encode(np.uint8([[0, 1]])))


def test_check_accounts_for_every_file(tmp_path, capsys):
    pairs(tmp_path, "train/a", "val/b", "spare/c")
    junk(tmp_path)
    for name in ("classes.txt", "README.md", "images/train/scan.dcm", "images/train/download", "boxes.json"):
        write(tmp_path / name, "a\nb")
    write(tmp_path / "masks/val/orphan.png", flat())
    write(tmp_path / "images/val/lonely.png", flat())
    assert cli.main(["check", "--experiment=icnet_custom", f"--data={tmp_path}", "--json"]) == 2
    out, err = capsys.readouterr()
    files = json.loads(out)["files"]
    assert (files["used"], files["ignored"]) == (5, len(JUNK) + 1)
    assert {each["reason"]: [os.path.basename(path) for path in each["examples"]] for each in files["left_out"]} == {
        ".json files that the reader masks does not use": ["boxes.json"],
        "images that are in no split, or that no label goes with": ["c.png", "c.png"],
        "no extension, which an image needs": ["download"],
        ".dcm is not a type that is read": ["scan.dcm"],
        "listed under the problems": ["lonely.png"],
        "masks with no image": ["orphan.png"],
    }
    assert "1 file is left out (.dcm is not" in err
    cli.main(["check", "--experiment=icnet_custom", f"--data={tmp_path}"])
    assert "files: 5 used, 6 ignored, 7 left out" in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(5))
def test_the_counts_add_up_for_any_reader(tmp_path, seed):
    random = np.random.default_rng(seed)
    folders = ["/".join(random.choice(["a", "b", "é c"], random.integers(1, 4))) for _ in range(80)]
    paths = [str(write(tmp_path / folder / f"{at}.x{random.integers(20)}", "")) for at, folder in enumerate(folders)]
    used = [path for path in paths if random.random() < 0.5 and not path.startswith(f"{tmp_path}/b/")]
    source = Source(
        "own", {"train": Split(tuple, used[1:])}, other_files=used[:1], left_out={f"{tmp_path}/b": "drafts"}
    )
    found = file_report.of(str(tmp_path), source, [])
    counts = {each.reason: each.count for each in found.left_out}
    assert (found.used, sum(counts.values())) == (len(used), 80 - len(used)) and len(counts) <= 10
    assert counts["drafts"] == sum(folder[0] == "b" for folder in folders)


def test_links_loops_and_runs_are_not_taken_for_lost_data(tmp_path):
    write(tmp_path / "store/a.png", "")
    (tmp_path / "train").symlink_to("store")
    (tmp_path / "store/loop").symlink_to(tmp_path)
    for name in ("params.yaml", "metadata.json", "report.png"):
        write(tmp_path / "runs/first" / name, "")
    found = file_report.of(str(tmp_path), Source("own", {"train": Split(tuple, [str(tmp_path / "train/a.png")])}), [])
    assert (found.used, found.ignored, found.left_out) == (2, 1, [])


def test_a_subset_that_is_no_split_is_used_or_named(tmp_path):
    for number, subset in enumerate(("Train", "Validation", "default")):
        write(tmp_path / f"images/{subset}/{subset}.png", flat(number))
        document = {
            "images": [{"id": 1, "file_name": f"{subset}.png", "width": 8, "height": 6}],
            "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 4, 4]}],
            "categories": [{"id": 1, "name": "cat"}],
        }
        write(tmp_path / f"annotations/instances_{subset}.json", json.dumps(document))
    found = official_ext.check("yolo_custom", data=tmp_path)
    is_used = sum(split.num_examples for split in found.splits.values()) == 3
    assert is_used or all(name in " ".join(found.warnings) for name in ("default.png", "instances_default.json"))


def test_a_split_with_no_examples_is_a_problem(tmp_path):
    write(tmp_path / "a/ortho/top_1_RGBIR.tif", flat())
    write(tmp_path / "a/top_1_label.tif", flat())
    found = official_ext.check("fcn_land_cover", data=tmp_path / "a")
    assert "the train split has no usable example" in found.problems[0].message
    pairs(tmp_path / "b", "train/a")
    (tmp_path / "b/images/val").mkdir()
    found = official_ext.check("icnet_custom", data=tmp_path / "b")
    assert "too few examples to hold any out" in found.problems[0].message
