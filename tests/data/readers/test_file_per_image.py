"""Pairing images with their label files."""

import pytest

from official_ext.common.errors import UserError
from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import BOX, CAT, LINE, files, image, objects
from tests.data.readers.writers import at, load, of_format, read_boxes, write


def test_label_files_whose_format_was_switched_midway(tmp_path):
    for name in "abcd":
        image(tmp_path / f"train/{name}.jpg")
    image(tmp_path / "val/a.jpg")
    write(tmp_path / "train/a.xml", tools.voc_xml([("cat", BOX)]))
    write(tmp_path / "train/c.json", tools.labelme_json([{"label": "fox", "points": [[10, 20], [50, 20], [10, 30]]}]))
    write(tmp_path / "train/d.txt", "A caption, and no label.")
    for path in ("train/b.txt", "val/a.txt"):
        write(tmp_path / path, "1 0.375 0.5 0.5 0.2")
    with pytest.raises(UserError, match=r"several formats.*classes\.txt"):
        read_boxes(at(tmp_path))
    write(tmp_path / "train/classes.txt", "dog\ncat")
    source = read_boxes(at(tmp_path))
    assert objects(source) == [CAT, CAT, [("fox", *BOX)], []] and objects(source, "validation") == [CAT]
    assert objects(read_boxes(at(tmp_path, format="voc", missing_labels="background"))) == [CAT, [], [], []]


@pytest.mark.parametrize(("suffix", "content"), [("txt", LINE), ("xml", tools.voc_xml([("cat", BOX)]))])
def test_label_files_with_the_prefix_of_an_upload(tmp_path, suffix, content):
    labels = {f"labels/{name}.{suffix}": content for name in ("0a1b2c3d-my_cat", "0a1b2c3e__b%20c", "d")}
    request = files(tmp_path, {**labels, "classes.txt": "cat"}, [f"images/{n}.jpg" for n in ("my cat", "b c", "d")])
    assert objects(read_boxes(request)) == [CAT] * 3
    assert objects(read_boxes(of_format(2, tmp_path))) == [[], CAT, []]
    write(tmp_path / f"labels/ffffffff-my_cat.{suffix}", content)
    assert "my cat.jpg: has the label files" in load(read_boxes(request)).problems[0]


def test_a_folder_of_captions_is_not_one_of_labels(tmp_path):
    tools.cvat(tmp_path, {"a.jpg": [("cat", BOX)]})
    write(tmp_path / "captions/a.txt", "A cat.")
    assert objects(read_boxes(at(tmp_path))) == [CAT]
