"""An edited plug-in never gets the examples of its earlier code, and an unchanged one is not decoded again."""

import importlib
import inspect
import os
import sys

import pytest
import tensorflow as tf

from official_ext import config
from official_ext.data.dataset import Dataset
from official_ext.data.source import Source

READER = """
import functools
import numpy as np
from age_helper import LAST
from official_ext.data.source import Item, Split

loads = []

def load(first, number):
    loads.append(number)
    return {{"image": np.zeros((2, 2, 3), np.uint8), "age": np.array([first, 0, 0, 0, 0, {middle}, LAST][number])}}

def read(first):
    return Split(lambda: [Item(str(n), functools.partial(load, first, n)) for n in range(7)])
"""


@pytest.fixture
def save(tmp_path, tmp_path_factory, monkeypatch):
    # The plug-ins that other tests wrote and imported are files that were saved while Python ran.
    for name, module in list(sys.modules.items()):
        if str(inspect.getattr_static(module, "__file__", "")).startswith(str(tmp_path_factory.getbasetemp())):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def save(name, text, is_old=True):
        (tmp_path / f"{name}.py").write_text(text)
        if is_old:
            os.utime(tmp_path / f"{name}.py", (1, 1))

    yield save
    forget()


def forget():
    for name in ("age_reader", "age_helper"):
        sys.modules.pop(name, None)


def ages(module, first=1):
    module["loads"].clear()
    examples = Dataset(Source("own", {"validation": module["read"](first)}), config.TaskConfig())["validation"]
    return [int(examples[number]["age"]) for number in (0, 5, 6)], 6 in module["loads"]


def imported():
    forget()
    importlib.invalidate_caches()
    return vars(importlib.import_module("age_reader"))


def test_an_edit_to_the_reader_or_to_what_it_imports_renews_the_cache(save):
    save("age_reader", READER.format(middle=2))
    save("age_helper", "LAST = 3")
    assert ages(imported()) == ([1, 2, 3], True)
    ages(imported())  # The first use may have loaded further modules.
    tf.function(lambda value: value + 1)(tf.zeros([]))
    assert ages(imported()) == ([1, 2, 3], False)
    assert ages(imported(), first=9)[0] == [9, 2, 3]
    save("age_reader", READER.format(middle=9))
    assert ages(imported())[0] == [1, 9, 3]
    save("age_helper", "LAST = 9")
    assert ages(imported())[0] == [1, 9, 9]


def test_a_file_that_is_saved_while_python_runs_does_not_stand_for_the_old_code(save):
    save("age_reader", READER.format(middle=2))
    save("age_helper", "LAST = 3")
    old = imported()
    save("age_reader", READER.format(middle=9), is_old=False)
    assert (ages(old)[0], ages(imported())[0]) == ([1, 2, 3], [1, 9, 3])


def test_a_notebooks_code_has_no_file(save):
    save("age_helper", "LAST = 3")
    for middle in (2, 9):
        exec(READER.format(middle=middle), cell := {"__name__": "notebook"})
        assert ages(cell)[0] == [1, middle, 3]
