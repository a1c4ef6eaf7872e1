"""Examples are read in other processes, which must start without TensorFlow."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from official_ext import UserError
from official_ext.data.cache.decoded import Cache
from official_ext.data.source import BadFileError
from tests.data.datasets import class_folders, open_dataset
from tests.data.readers.writers import flat, write, write_records
from tests.data.test_cache import Folder
from tests.data.test_scenes import scene, write_scene

READ_ALL = """
import pickle, sys
read = [[examples[index] for index in range(len(examples))] for examples in pickle.load(sys.stdin.buffer)]
pickle.dump((read, sorted({"tensorflow", "official", "official_ext.config"} & set(sys.modules))), sys.stdout.buffer)
"""


def data_sets(root):
    """One of each layout, with the experiment that reads it."""
    yield "vgg16_custom", class_folders(root / "classes", [2, 2])
    for number in range(3):
        for folder in ("masks", "yolo", "voc", "coco"):
            write(root / f"{folder}/images/{number}.png", flat(number))
        write(root / f"masks/masks/{number}.png", flat(number % 2))
        write(root / f"yolo/labels/{number}.txt", "0 0.5 0.5 0.5 0.5")
        box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox>"
        write(root / f"voc/images/{number}.xml", f"<annotation><object><name>a</name>{box}</object></annotation>")
        write_scene(root / "scenes", f"{number}.tif", *scene(number))
    write(
        root / "coco/all.json",
        '{"images": [{"id": 0, "file_name": "0.png"}, {"id": 1, "file_name": "1.png"}], "categories": [{"id": 1,'
        ' "name": "a"}], "annotations": [{"image_id": 0, "category_id": 1, "bbox": [1, 1, 3, 3]}]}',
    )
    sides = {"xmin": [0.1], "ymin": [0.1], "xmax": [0.6], "ymax": [0.6]}
    row = {"image/encoded": flat(5), "image/class/label": [1], "image/segmentation/class/encoded": flat(1)}
    row |= {"image/object/class/text": [b"a"], **{f"image/object/bbox/{side}": at for side, at in sides.items()}}
    tensors = {"inputs": np.ones((4, 4, 2), np.float32), "labels": np.ones((4, 4, 1), np.uint8)}
    row |= {key: tf.io.serialize_tensor(value).numpy() for key, value in tensors.items()}
    write_records(root / "records/all.tfrecord", [row] * 3)
    yield from (("icnet_custom", root / "masks"), ("fcn_land_cover", root / "scenes"))
    yield from (("yolo_custom", root / name) for name in ("yolo", "voc", "coco"))
    for experiment in ("vgg16_custom", "icnet_custom", "yolo_custom", "fcn_land_cover"):
        yield from ((experiment, root / "records"), (experiment, "demo"))


@pytest.mark.slow
def test_every_layout_is_read_in_a_process_without_tensorflow_even_after_eviction(tmp_path):
    sent = []
    for experiment, data in data_sets(tmp_path):
        for stream in (False, True):
            settings = {"task__train_data__stream": stream, "task__validation_data__stream": stream}
            cache = str(tmp_path / f"cache-{len(sent) % 3}")
            dataset = open_dataset(
                experiment, data, task__data__demo_examples=2, task__data__cache_dir=cache, **settings
            )
            sent += [dataset["train"], dataset["validation"]]
    payload = pickle.dumps(sent)
    shutil.rmtree(tmp_path / "cache-0")
    child = subprocess.run([sys.executable, "-c", READ_ALL], input=payload, stdout=subprocess.PIPE, check=True)
    read, imported = pickle.loads(child.stdout)
    assert imported == [] and all(read)
    np.testing.assert_equal(read, [list(examples) for examples in sent])


def test_an_entry_that_no_one_holds_any_more_is_named(tmp_path):
    payload = pickle.dumps(Cache(tmp_path / "cache", 1).open("train", Folder(tmp_path / "data").split, None))
    assert len(pickle.loads(payload)) == 3
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match="removed while it was in use"):
        pickle.loads(payload)


def test_a_bad_file_s_error_arrives_as_itself():
    error = pickle.loads(pickle.dumps(BadFileError("a.png", "is broken.")))
    assert (type(error), str(error), error.problem.file) == (BadFileError, "a.png: is broken.", "a.png")
