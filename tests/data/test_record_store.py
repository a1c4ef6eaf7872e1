"""Records by key, and the picks and samples that outlast an added example."""

import collections
import pickle

import numpy as np
import pytest

from official_ext.data import serialization
from official_ext.data.cache import store as cache_store
from official_ext.data.cache.store import RECORDS, CacheFolder
from official_ext.data.sampling import IdentityRing
from official_ext.data.survey import stable_sample


def get(folder, numbers, rank=0, fails_at=None):
    """The numbers whose records had to be made."""
    numbers, made = list(numbers), []

    def make(positions):
        for position in positions:
            if len(made) == fails_at:
                raise KeyboardInterrupt
            made.append(numbers[position])
            yield serialization.encode({"value": np.array(numbers[position])})

    store = cache_store.RecordStore(CacheFolder(folder, 10**9), "numbers", "", rank)
    stored = store.get([f"<{number}>" for number in numbers], make)
    copy = pickle.loads(pickle.dumps(stored))
    assert [int(copy[index]["value"]) for index in range(len(copy))] == numbers
    return made


def test_only_new_records_are_made_and_many_share_a_file(tmp_path):
    assert len(get(tmp_path, range(6000))) == 6000
    assert get(tmp_path, [-1, *range(5999, 5, -1), -1]) == [-1]
    assert len(list(tmp_path.glob(f"*/{RECORDS}"))) == 32 + 1


def test_a_kill_or_damage_costs_one_pack(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        get(tmp_path, range(384), rank=1, fails_at=200)
    assert sorted(get(tmp_path, range(384))) == [*range(128), *range(256, 384)]
    next(tmp_path.glob(f"*/{RECORDS}")).write_bytes(b"cut")
    assert len(get(tmp_path, range(384))) == 128


def test_the_packs_of_many_rounds_are_joined(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_store, "_MOST_PACKS", 4)
    for count in range(1, 15):
        assert get(tmp_path, range(count)) == [count - 1]
    store = cache_store.RecordStore(CacheFolder(tmp_path, 10**9), "numbers", "")
    assert len(store.get([f"<{number}>" for number in range(14)], None)._files) <= 4


def test_picks_are_about_even_and_change_only_to_the_added_example():
    names = [f"image {number}" for number in range(50)]
    picks = []
    for each in (names, ["new", *names[::-1]]):
        ring, rng = IdentityRing(each), np.random.default_rng(0)
        picks.append([each[ring.pick(rng)] for _ in range(5000)])
    assert all(after in (before, "new") for before, after in zip(*picks, strict=True))
    counts = collections.Counter(picks[0])
    assert len(counts) == 50 and max(counts.values()) < 150


def test_a_sample_outlasts_added_and_moved_files():
    def sample(paths):
        return {paths[index].rpartition("/")[2] for index in stable_sample(paths, 48)}

    paths = [f"data/cat/{number}.jpg" for number in range(300)]
    assert len(sample(paths) - sample(["a.jpg", *(path.replace("data/cat", "dog") for path in paths)])) <= 1
