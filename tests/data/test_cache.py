import os
import resource
import shutil
from concurrent import futures

import numpy as np
import pytest
from PIL import Image

import official_ext
from official_ext import UserError
from official_ext.common.logs import log
from official_ext.data import serialization
from official_ext.data.cache.decoded import Cache
from official_ext.data.images.decoding import read_image
from official_ext.data.images.resizing import SizeLimit
from official_ext.data.source import Item, Split
from tests.data.readers.writers import encode, write


class Folder:
    """Three pictures, and a split of them that counts its decodes."""

    def __init__(self, path, shade=0):
        path.mkdir()
        self.paths, self.decodes = [path / f"{number}.png" for number in range(3)], 0
        for number, each in enumerate(self.paths):
            Image.new("RGB", (40, 20), (number, shade, 0)).save(each)

    def load(self, path):
        self.decodes += 1
        return {"image": read_image(path)}

    @property
    def split(self):
        items = [Item(str(path), lambda path=path: self.load(path)) for path in self.paths]
        return Split(lambda: items, list(map(str, self.paths)))


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache", 1)


def test_a_second_use_decodes_nothing_and_a_changed_file_is_noticed(cache, tmp_path):
    folder = Folder(tmp_path / "data")
    first = cache.open("train", folder.split, None)
    assert cache.open("train", folder.split, None)[2]["image"][0, 0].tolist() == [2, 0, 0]
    assert folder.decodes == 3
    before = folder.paths[2].stat()
    Image.new("RGB", (40, 20), (9, 0, 0)).save(folder.paths[2])
    os.utime(folder.paths[2], ns=(before.st_atime_ns, before.st_mtime_ns))
    changed = cache.open("train", folder.split, None)
    assert changed[2]["image"][0, 0].tolist() == [9, 0, 0]
    assert changed.summary.fingerprint != first.summary.fingerprint
    assert sorted(os.listdir(tmp_path / "data")) == ["0.png", "1.png", "2.png"]


def test_a_copy_has_the_same_fingerprint_and_a_limit_only_shrinks(cache, tmp_path):
    first = cache.open("train", Folder(tmp_path / "a").split, None)
    copy = cache.open("train", Folder(tmp_path / "b").split, SizeLimit(10))
    assert copy.summary.fingerprint == first.summary.fingerprint
    assert (copy[0]["image"].shape, copy.summary.widths[0]) == ((10, 20, 3), 40)


def test_users_at_the_same_time_build_an_entry_once(tmp_path):
    folder = Folder(tmp_path / "data")
    with futures.ThreadPoolExecutor(4) as pool:
        opened = list(pool.map(lambda _: Cache(tmp_path / "cache", 1).open("train", folder.split, None), range(4)))
    assert [len(each) for each in opened] == [3] * 4 and folder.decodes == 3


@pytest.mark.parametrize("name", ["examples.bin", "index.json"])
def test_a_truncated_entry_is_built_again(cache, tmp_path, name, capsys):
    folder = Folder(tmp_path / "data")
    cache.open("train", folder.split, None)
    os.truncate(next((tmp_path / "cache").rglob(name)), 50)
    assert cache.open("train", folder.split, None)[2]["image"][0, 0, 0] == 2
    assert "damaged" in capsys.readouterr().err


def test_the_least_recently_used_entry_goes(tmp_path):
    cache = Cache(tmp_path / "cache", 36_000 / 1e9)  # An entry takes about 15,500 bytes.
    first, second, third = (Folder(tmp_path / str(shade), shade) for shade in range(3))
    cache.open("train", first.split, None)
    evicted = cache.open("train", second.split, None)
    for entry in (tmp_path / "cache").rglob("index.json"):
        os.utime(entry.parent, (1, 1))
    for folder in (first, third, first, second):
        cache.open("train", folder.split, None)
    assert (first.decodes, second.decodes) == (3, 6)
    assert evicted[1]["image"][0, 0].tolist() == [1, 1, 0]
    with pytest.raises(UserError, match="cache_limit_gb"):
        Cache(tmp_path / "small", 1e-6).open("train", first.split, None)


def test_records_keep_every_array():
    rng = np.random.default_rng(0)
    for _ in range(50):
        shapes = [rng.integers(0, 4, rng.integers(0, 4)) for _ in range(3)]
        example = {
            kind: np.asarray(rng.random(shape) * 9).astype(kind)
            for kind, shape in zip(("u1", "f4", "i8"), shapes, strict=True)
        }
        decoded = serialization.decode(bytearray(serialization.encode(example)))
        for kind, array in example.items():
            np.testing.assert_array_equal(decoded[kind], array, strict=True)


def test_eval_after_train_reads_the_same_entries(tiny_run, tmp_path, capsys):
    shutil.copytree(tiny_run("icnet_custom"), tmp_path / "run")
    capsys.readouterr()
    official_ext.evaluate(tmp_path / "run")
    assert "Decoding" not in capsys.readouterr().err


def test_cleaning_deletes_only_our_own_files(tmp_path):
    examples, cache = tmp_path / "cache/examples", Cache(tmp_path / "cache", 18_000 / 1e9)
    cache.open("train", Folder(tmp_path / "first").split, None)
    (entry,) = (path for path in examples.iterdir() if path.is_dir())
    theirs = ["thesis.partial/draft.tex", "thesis.lock", f"{'a' * 32}/index.json", f"{'a' * 32}/examples.bin"]
    theirs += [f"{'b' * 32}.partial/notes.txt", f"{entry.name}/notes.txt", "notes.partial"]
    for name in theirs:
        write(examples / name, "mine")
    left_by_a_kill = write(examples / f"{'c' * 32}.partial/examples.bin", "cut")
    cache.open("train", Folder(tmp_path / "second", 1).split, None)
    assert [(examples / name).read_text() for name in theirs] == ["mine"] * len(theirs)
    assert os.listdir(entry) == ["notes.txt"] and not left_by_a_kill.parent.exists()


def test_an_entry_is_built_again_beside_a_stranger_s_file(cache, tmp_path):
    folder = Folder(tmp_path / "data")
    cache.open("train", folder.split, None)
    index = next((tmp_path / "cache").rglob("index.json"))
    notes = write(index.with_name("notes.txt"), "mine")
    index.unlink()
    assert len(cache.open("train", folder.split, None)) == 3 and notes.exists()


@pytest.mark.parametrize("edits", [False, True])
def test_a_large_validation_example_is_cached_small_and_unchanged(cache, tmp_path, edits):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (200, 210, 3), np.uint8))
    path = write(tmp_path / "large.jpg", encode(noise.resize((2100, 2000)), "JPEG", orientation=6))

    def load():
        image = read_image(path)
        image[0, 0] += edits
        return {"image": image, "mask": np.int16(np.indices(image.shape[:2])[0] // 100), "weight": np.array(2.5)}

    examples = cache.open("validation", Split(lambda: [Item("large", load)], [str(path)]), None)
    for key, array in load().items():
        assert examples[0][key].dtype == array.dtype and np.array_equal(examples[0][key], array)
    assert examples[0]["mask"].flags.writeable
    size = next((tmp_path / "cache").rglob("examples.bin")).stat().st_size
    assert size < (2100 * 2000 * 3 if edits else path.stat().st_size + 100_000)


@pytest.mark.parametrize("room", [0, 3000, 7000])
def test_a_full_disk_is_named_and_leaves_no_entry(cache, tmp_path, room, monkeypatch):
    split, limits = Folder(tmp_path / "data").split, resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(log, "disabled", True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(UserError, match=r"cannot be written.*free some space.*train_data\.stream=true"):
            cache.open("train", split, None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [path for path in (tmp_path / "cache/examples").iterdir() if path.is_dir()]
    assert len(cache.open("train", split, None)) == 3


def test_a_reader_s_own_error_is_not_blamed_on_the_cache(cache, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        cache.open("train", Split(lambda: [Item("a", (tmp_path / "missing").read_bytes)]), None)
