"""A run reads its data by the rules that it began with, and is told where the first release misread it."""

import json

import numpy as np
import pytest

import official_ext
from official_ext import UserError
from official_ext.data import run_changes
from official_ext.training import models, run_metadata
from tests import tiny
from tests.data.readers.test_mask_rules import BLACK, GREEN, RED, bands, masks_in, paletted


def task_for(experiment, data, **changes):
    overrides = tiny.settings(experiment, task__data__path=str(data), **changes)
    config = official_ext.load_config(experiment, params_override=overrides)
    return config, models.make_task(config)


def begun(experiment, data, released=False, **changes):
    """The metadata of a run on this data, with no training."""
    config, task = task_for(experiment, data, **changes)
    if released:
        task = task.for_stored_run({"classes": [], "class_ids": None, "channels": 3, "dtype": "", "statistics": {}})
        del task.info
    metadata = json.loads(json.dumps(run_metadata.new_metadata(config, task, task.check_data(), [])))
    return {key: value for key, value in metadata.items() if key != "rules" or not released}


def reopened(experiment, data, metadata, **changes):
    return task_for(experiment, data, **changes)[1].for_stored_run(metadata)


def test_the_stored_rule_is_applied_to_other_data(tmp_path):
    metadata = begun("icnet_custom", masks_in(tmp_path / "a", *[bands(0, 128, 255)] * 3))
    assert (metadata["classes"], metadata["class_ids"]) == (["0", "128", "255"], [0, 128, 255])
    same = reopened("icnet_custom", tmp_path / "a", metadata)
    assert run_changes.changes(same.dataset, metadata, ["train", "validation"]) == []
    other = masks_in(tmp_path / "b", bands(0, 255), bands(0, 255))
    official_ext.check("icnet_custom", data=other)  # Its own reading must not be taken from the cache.
    scored = reopened("icnet_custom", other, metadata).for_scoring(None)
    assert scored.dataset["validation"].summary.class_counts == {0: 120, 2: 120}


@pytest.mark.parametrize(
    ("experiment", "masks", "old_labels", "cause"),
    [
        ("icnet_custom", [bands(0, 128, 255)], [-1, 0, 128], "took the mask values 0, 128, 255 for class indices"),
        ("icnet_binary", [bands(*range(40))], [0], "erased objects"),
        ("icnet_custom", [paletted((0, 1), BLACK, RED), paletted((0, 1), BLACK, GREEN)], [0, 1], "palettes differ"),
        ("icnet_custom", [bands(0, 1, 255)], [-1, 0, 1], None),
    ],
)
def test_a_released_run_reads_as_it_did_and_is_told_if_that_was_wrong(
    tmp_path, capsys, experiment, masks, old_labels, cause
):
    metadata = begun(experiment, masks_in(tmp_path, *masks * 3), released=True)
    task = reopened(experiment, tmp_path, metadata)
    assert np.unique(task.dataset["validation"][0]["mask"]).tolist() == old_labels
    capsys.readouterr()
    assert run_changes.changes(task.dataset, metadata, ["train", "validation"]) == []
    run_changes.warn_if_misread(task.for_scoring(None).dataset, metadata)
    said = capsys.readouterr().err
    assert said.count("which read this data wrongly") == (2 if cause else 0) and (cause or "") in said


def test_other_counts_from_the_same_files_stop_a_resume(tmp_path):
    metadata = begun("icnet_custom", masks_in(tmp_path, *[bands(0, 1)] * 3), released=True)
    metadata["data"]["splits"]["train"]["class_counts"]["1"] += 1
    with pytest.raises(UserError, match=r"read this data wrongly: the same files gave .* 181 of '1', and give 180"):
        run_metadata.check_same_data("run", metadata, reopened("icnet_custom", tmp_path, metadata).dataset)


def test_a_name_that_the_first_release_took_for_a_number(tmp_path):
    masks_in(tmp_path, *[bands(0, 1)] * 3, yaml="names: [1.1, 1.20]")
    metadata = {**begun("icnet_custom", tmp_path, released=True), "classes": ["1.1", "1.2"]}
    with pytest.raises(UserError, match=r"read this data wrongly: it read the class name '1\.20' as '1\.2'"):
        run_metadata.check_same_data("run", metadata, reopened("icnet_custom", tmp_path, metadata).dataset)
