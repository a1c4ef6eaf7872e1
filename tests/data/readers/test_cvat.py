"""CVAT's XML: subsets, tracks and tags."""

import pytest

from official_ext import kinds
from official_ext.common.errors import UserError
from official_ext.data import readers
from tests.data.readers import tool_exports as tools
from tests.data.readers.tool_exports import CAT, CVAT_BOX, files, image, objects
from tests.data.readers.writers import at, load, of_format, read_boxes, write


def test_cvat_subsets_are_splits_and_others_are_named(tmp_path):
    subsets = ("Train", "Validation", "default")
    for subset in subsets:
        image(tmp_path / "images" / subset / "a.jpg")
    body = "".join(tools.cvat_image(CVAT_BOX.format(""), more=f'subset="{subset}"') for subset in subsets)
    write(tmp_path / "annotations.xml", tools.cvat_xml(body))
    source = read_boxes(at(tmp_path))
    names = {split: [item.name for item in found.items()] for split, found in source.splits.items()}
    assert names == {name.lower(): [str(tmp_path / "images" / name / "a.jpg")] for name in subsets[:2]}
    assert "subset 'default'" in source.left_out[str(tmp_path / "images/default/a.jpg")]


def test_cvat_tracks_give_the_boxes_of_their_frames(tmp_path):
    for number in range(2):
        image(tmp_path / f"images/frame_00000{number}.PNG")
    frames = "".join(CVAT_BOX.replace('label="cat"', "").format(f'frame="{n}" outside="{n}"') for n in range(2))
    write(tmp_path / "annotations.xml", tools.cvat_xml(f'<track id="0" label="cat">{frames}</track>'))
    assert objects(read_boxes(at(tmp_path))) == [CAT]


def test_the_frame_that_ends_a_cvat_track_is_no_example(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="10" ytl="20" xbr="50" ybr="30"/>'
    tracks = "".join(f'<track label="cat">{box.format(n, 0)}{box.format(n + 1, 1)}</track>' for n in (0, 1, 4))
    request = files(tmp_path, {"annotations.xml": tools.cvat_xml(tracks)}, [f"frame_00000{n}.PNG" for n in range(6)])
    assert objects(read_boxes(request)) == [CAT] * 3
    assert objects(read_boxes(of_format(2, tmp_path))) == [CAT, CAT, [], CAT, []]


def test_cvat_tags_are_classes(tmp_path):
    rows = [("Train", "a", "full"), ("Train", "b", "empty"), ("Train", "c", ""), ("Validation", "a", "empty")]
    body = "".join(
        tools.cvat_image(f'<tag label="{tag}"/>' * bool(tag), f"{name}.jpg", f'subset="{subset}"')
        for subset, name, tag in rows
    )
    request = files(tmp_path, {"annotations.xml": tools.cvat_xml(body)}, [f"images/{s}/{n}.jpg" for s, n, _ in rows])
    source = readers.read(request, (kinds.Class(),))
    assert tuple(source.classes) == ("empty", "full") and not source.problems
    assert load(source).each("label") == [1, 0] and load(source, "validation").each("label") == [0]
    with pytest.raises(UserError, match="looks like classification data, cvat_tags"):
        read_boxes(request)
