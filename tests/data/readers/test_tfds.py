"""TFDS's own builders run here, on archives that a loopback server gives them."""

import functools
import http.server
import importlib
import json
import tarfile
import threading
import zipfile

import numpy as np
import pytest

from official_ext.common.errors import UserError
from official_ext.data.readers.parsers import tfds
from official_ext.data.source import Request, SplitLocation
from tests.data.readers.writers import at, flat, load, read_boxes, read_classes, read_masks


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder, and the address that it is served at. The pets builder is pointed there."""
    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        builder = tfds.library().builder_cls("oxford_iiit_pet")
        monkeypatch.setattr(importlib.import_module(builder.__module__), "_BASE_URL", url)
        yield folder, url
        server.shutdown()


def request(tmp_path, name, **splits):
    data_dir = str(tmp_path / "tfds")
    return Request(splits={key: SplitLocation((), name, split, data_dir) for key, split in splits.items()})


def test_pets_through_the_real_builder_equal_the_folder(tmp_path, served, shared_data):
    pets = shared_data / "oxford_pet"
    with (
        tarfile.open(served[0] / "images.tar.gz", "w") as images,
        tarfile.open(served[0] / "annotations.tar.gz", "w") as labels,
    ):
        for name, count in (("trainval.txt", 4), ("test.txt", 2)):
            lines = (pets / "annotations" / name).read_text().splitlines()[:count]
            (tmp_path / name).write_text("\n".join(lines))
            labels.add(tmp_path / name, f"annotations/{name}")
            for stem in (line.split()[0] for line in lines):
                for archive, path in ((images, f"images/{stem}.jpg"), (labels, f"annotations/trimaps/{stem}.png")):
                    archive.add((pets / path).resolve(), path)
    source = read_masks(request(tmp_path, "oxford_iiit_pet", train="train", validation="test"))
    assert source.classes == ("pet", "background", "border") and source.splits["train"].seekable
    folder = read_masks(at(pets))

    def contents(examples):
        return sorted((example["image"].tobytes(), example["mask"].tobytes()) for example in examples)

    expected = [item.load() for item in list(folder.splits["train"].items())[:4]]
    assert contents(load(source).examples) == contents(expected) and len(load(source, "validation").examples) == 2

    sliced = read_classes(request(tmp_path, "oxford_iiit_pet", train="train[:3]", validation="train[3:]"))
    parts = [load(sliced, split).examples for split in sliced.splits]
    assert [len(part) for part in parts] == [3, 1] and sliced.classes[parts[1][0]["label"]] == "Abyssinian"
    assert len({example["image"].tobytes() for part in parts for example in part}) == 4
    assert list(read_masks(at(tmp_path / "tfds")).splits) == ["train", "test"]
    with pytest.raises(UserError, match=r"no split 'val'.*train"):
        read_masks(request(tmp_path, "oxford_iiit_pet", train="val"))
    with pytest.raises(UserError, match="no objects/bbox"):
        read_boxes(request(tmp_path, "oxford_iiit_pet", train="train"))


def test_coco_through_the_real_builder(tmp_path, served, monkeypatch):
    folder, url = served
    document = {
        "images": [{"id": 5, "file_name": "a.jpg", "width": 40, "height": 20}],
        "annotations": [{"id": 1, "image_id": 5, "category_id": 90, "bbox": [4, 5, 20, 10], "area": 77, "iscrowd": 1}],
        "categories": [{"id": number, "name": f"c{number}"} for number in range(11, 91)],
    }
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        for split in ("train", "val", "test"):
            archive.writestr(f"{split}2017/a.jpg", flat(width=40, height=20, kind="JPEG"))
            kind = "image_info" if split == "test" else "instances"
            archive.writestr(f"annotations/{kind}_{split}2017.json", json.dumps(document))
    manager = tfds.library().download.DownloadManager
    fetch = manager.download_and_extract
    monkeypatch.setattr(
        manager, "download_and_extract", lambda self, urls: dict.fromkeys(urls, fetch(self, f"{url}/all.zip"))
    )
    source = read_boxes(request(tmp_path, "coco/2017", train="", validation="validation"))
    (example,) = load(source, "validation").examples
    np.testing.assert_allclose(example["boxes"], [[0.25, 0.1, 0.75, 0.6]])
    assert source.classes[example["classes"][0]] == "c90" and example["is_crowd"][0] and example["area"][0] == 77


def test_the_installed_release_has_its_bucket_look_ups_off():
    assert tfds.library().core.utils.gcs_utils._is_gcs_disabled


def test_a_failed_download_names_the_way_out(tmp_path, served):
    with pytest.raises(UserError, match=r"could not download.*404.*--data"):
        read_masks(request(tmp_path, "oxford_iiit_pet", train="train"))


@pytest.mark.parametrize(("name", "message"), [("cifar_10x", "Did you mean"), ("someone:set", "not looked up")])
def test_an_unknown_name_is_refused(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        read_classes(request(tmp_path, name, train="train"))
