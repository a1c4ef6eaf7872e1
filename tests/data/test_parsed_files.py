"""A large COCO file is parsed once, and read from the cache after that."""

import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext.data.cache import decoded
from official_ext.data.readers.parsers import json_xml
from official_ext.training import models

COUNT = 6


def write(folder, left):
    images = [{"id": number, "file_name": f"{number}.png", "width": 40, "height": 20} for number in range(COUNT)]
    # The last image has no box, and one box has no image.
    boxes = [
        {"image_id": number, "category_id": 7, "bbox": [left + number, 2, 10, 8], "area": 50, "note": "x" * 10_000}
        for number in (*range(COUNT - 1), 99)
    ]
    document = {"images": images, "annotations": boxes, "categories": [{"id": 7, "name": "fish"}]}
    (folder / "annotations.json").write_text(json.dumps(document))


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Opens the data as a new start would. `opened.parses` has an entry for each time that the file was parsed."""

    def source():
        settings = {"task.data.cache_dir": str(tmp_path / "cache")}
        config = official_ext.load_config("yolo_custom", data=tmp_path / "data", params_override=settings)
        return models.make_task(config).dataset.source

    (tmp_path / "data").mkdir()
    for number in range(COUNT):
        Image.new("RGB", (40, 20)).save(tmp_path / "data" / f"{number}.png")
    write(tmp_path / "data", 4)
    source.parses, read = [], json_xml.read_json
    monkeypatch.setattr(decoded, "LEAST_BYTES", 1000)
    monkeypatch.setattr(json_xml, "read_json", lambda *given: source.parses.append(given) or read(*given))
    return source


def lefts(items):
    return np.concatenate([item.load()["boxes"][:, 1] * 40 for item in items]).round().tolist()


def test_it_is_parsed_again_only_when_it_has_changed(opened, tmp_path):
    for source in (opened(), opened()):
        assert (source.classes, source.class_ids) == (("fish",), [7]) and len(opened.parses) == 1
        assert lefts(source.splits["train"].items()) == [4, 5, 6, 7, 8]
        assert "such as 99" in source.problems["train"][0].message
    write(tmp_path / "data", 9)
    assert lefts(opened().splits["train"].items()) == [9, 10, 11, 12, 13]


def test_its_items_are_sent_without_the_annotations_and_outlive_the_cache(opened, tmp_path):
    items = list(opened().splits["train"].items())
    shutil.rmtree(tmp_path / "cache")
    sent = pickle.dumps(items)
    assert len(sent) < 10_000 and lefts(pickle.loads(sent)) == [4, 5, 6, 7, 8]
