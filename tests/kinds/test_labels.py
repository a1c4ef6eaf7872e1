"""Labels are checked against their kinds, and none is left unmoved in silence."""

import dataclasses
import pickle

import numpy as np
import pytest

from official_ext import UserError, kinds
from official_ext.data.examples import inspect
from official_ext.data.source import Item
from official_ext.kinds import dispatch
from official_ext.tasks.classification.task import ClassificationTask

IMAGE = np.zeros((4, 6, 3), np.uint8)
BOXES = {"image": IMAGE, "boxes": np.float32([[0, 0, 0.5, 0.25], [0, 0, 1, 1]]), "classes": np.int64([2, 2])}
MIRROR = kinds.Flip(horizontal=True)


@pytest.mark.parametrize(
    ("kind", "example", "message"),
    [
        (kinds.Class(), {}, "'label' is missing. Give it as int []."),
        (kinds.Class(), {"label": np.float32(1)}, "'label' is float32 []. Give it as int []."),
        (kinds.Class(), {"label": np.int64([1])}, "'label' is int64 [1]. Give it as int []."),
        (kinds.Mask(), {"mask": np.zeros((6, 4), int)}, "'mask' has height = 6, but the image has height = 4."),
        (kinds.Boxes(), {**BOXES, "classes": np.int64([1])}, "'classes' has n = 1, but 'boxes' has n = 2."),
        (kinds.Boxes(), {**BOXES, "is_crowd": np.zeros(3, bool)}, "'is_crowd' has n = 3"),
        (kinds.Boxes(), {**BOXES, "boxes": np.zeros((2, 5))}, "Give it as float [n, 4]."),
        (kinds.Boxes(), {**BOXES, "boxes": BOXES["boxes"] * 4}, "has [0, 0, 2, 1]. Give top, left"),
        (kinds.Boxes(), {**BOXES, "boxes": BOXES["boxes"][:, ::-1]}, "has [0.25, 0.5, 0, 0]"),
        (kinds.Boxes(), {**BOXES, "boxes": BOXES["boxes"] * np.nan}, "has [nan,"),
        (kinds.Boxes(per_box=["id"]), {**BOXES, "id": np.int64(1)}, "Give it as any [n, ...]."),
    ],
)
def test_labels_that_do_not_fit_are_a_problem_of_their_file(kind, example, message):
    problem = inspect(Item("a.jpg", lambda: {"image": IMAGE, **example}), [kind])
    assert problem.file == "a.jpg" and message in problem.message


def test_a_reader_need_not_give_crowds_and_areas():
    example, _ = inspect(Item("a.jpg", lambda: BOXES), [kinds.Boxes()])
    assert example["is_crowd"].tolist() == [False, False] and example["area"].tolist() == [3, 24]
    example, _ = inspect(Item("a.jpg", lambda: {**BOXES, "area": np.float32([1, 2])}), [kinds.Boxes()])
    assert example["area"].tolist() == [1, 2]


def test_each_kind_counts_its_own():
    example = {**BOXES, "label": np.int64(5), "mask": np.int16([[-1, 0, 3, 3, 3, 3]] * 4)}
    counts = [kinds.count_labels(example, each) for each in ([kinds.Boxes()], [kinds.Mask()], None, [])]
    assert counts == [{2: 2}, {0: 4, 3: 16}, {5: 1}, {}]


@pytest.mark.parametrize("declared", [None, [kinds.Class()]])
def test_values_with_no_place_pass_and_those_that_may_have_one_are_refused(declared):
    harmless = {"label": np.int64(1), "weight": np.float32([2]), "tags": np.array(["a", "b"]), "name": "a.jpg"}
    kinds.warp_labels({"image": IMAGE, **harmless}, MIRROR, declared)
    example = {"image": IMAGE, "label": np.int64(1), "point": np.float32([0.1, 0.2])}
    kinds.warp_labels(example, kinds.Resize((2, 2)), declared)
    kinds.warp_labels(example, MIRROR, [kinds.Class(), kinds.Values("point")])
    with pytest.raises(UserError, match=r"cannot move 'point'.*kinds.Values\('point'\)"):
        kinds.warp_labels(example, MIRROR, declared)
    with pytest.raises(UserError, match="cannot move 'is_hard'"):
        kinds.warp_labels({**BOXES, "is_hard": np.array([True, False])}, MIRROR, declared)


def test_undeclared_boxes_move_with_their_padding_unless_they_are_in_other_units():
    padded = {"image": IMAGE, "boxes": np.float32([[0, 0, 0.5, 0.25], [0, 0, 0, 0]])}
    assert kinds.warp_labels(padded, MIRROR, None)["boxes"].tolist() == [[0, 0.75, 0.5, 1], [0, 1, 0, 1]]
    with pytest.raises(UserError, match="cannot move 'boxes'"):
        kinds.warp_labels({**BOXES, "boxes": BOXES["boxes"] * 4}, MIRROR, None)


@dataclasses.dataclass(frozen=True)
class Angle(kinds.Kind):
    @property
    def label_fields(self):
        return {"angle": kinds.Field("float")}


@pytest.mark.parametrize(
    ("declared", "label", "message"),
    [
        (None, {"depth": np.zeros((4, 6))}, "cannot move 'depth', whose kind is unknown"),
        ([Angle()], {"angle": np.float32(1)}, "Angle has no `warp`"),
    ],
)
def test_a_label_that_cannot_be_moved_is_refused(declared, label, message):
    with pytest.raises(UserError, match=message):
        kinds.warp_labels({"image": IMAGE, **label}, MIRROR, declared)
    kinds.warp_labels({"image": IMAGE, **label}, kinds.Resize((2, 3)), declared)


def test_a_subclass_with_its_own_labels_or_outputs_inherits_no_declaration():
    class Outputs(ClassificationTask):
        def postprocess(self, outputs, image_size): ...

    class Labels(ClassificationTask):
        def read_data(self, request): ...

    class Declares(Labels):
        label_kinds = (Angle(),)

    class Further(Declares):
        def read_data(self, request): ...

    assert (Outputs.label_kinds, Outputs.output_kinds) == ((kinds.Class(),), None)
    assert (Labels.label_kinds, Labels.output_kinds) == (None, (kinds.Class(),))
    assert Further.label_kinds == (Angle(),)


def test_kinds_survive_json_and_pickle():
    declared = [kinds.Class(), kinds.Mask(), kinds.Boxes(0.5, ["id"]), kinds.Values(["a", "b"])]
    assert dispatch.output_kinds(dispatch.describe(None, declared)) == pickle.loads(pickle.dumps(declared)) == declared


@pytest.mark.parametrize(
    ("declared", "message"),
    [(kinds.Mask(), "a tuple of instances"), ([kinds.Mask], "a tuple of instances"), ([Angle()], "is not registered")],
)
def test_a_wrong_declaration_is_refused(declared, message):
    with pytest.raises(UserError, match=message):
        dispatch.to_json(declared)
