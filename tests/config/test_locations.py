import pytest

import official_ext
from official_ext.config import keys, locations


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("task.annotation_file", "truth.json"),
        ("task.init_checkpoint", "runs/first"),
        ("task.data.cache_dir", "cache"),
        ("task.validation_data.tfds_data_dir", "tfds"),
        ("task.model.backbone.pretrained", "weights/resnet"),
        ("task.model.backbone.pretrained", "weights/gone.safetensors"),
    ],
)
def test_local_paths_are_stored_absolute(tmp_path, monkeypatch, key, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights/resnet").mkdir(parents=True)
    config = official_ext.load_config("yolo_custom", params_override={"task.model.backbone.type": "resnet", key: name})
    assert keys.lookup(config, key) == str(tmp_path / name)


def test_a_repository_s_name_is_no_path():
    name, key = "timm/resnet18.a1_in1k", "task.model.backbone.pretrained"
    assert keys.lookup(official_ext.load_config("icnet_custom", params_override={key: name}), key) == name


def test_a_stored_path_may_be_relative_or_have_moved_but_not_be_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a/best").mkdir(parents=True)

    def is_same(stored, given):
        return locations.is_same_place("task.init_checkpoint", str(stored), str(tmp_path / given))

    assert is_same("a/best", "a/best") and is_same(tmp_path / "old_home/a/best", "a/best")
    assert not is_same("a/best", "b/best") and not is_same(tmp_path / "a/best", "b/best")
