"""Encodings of VOC files, and the syntax of label maps."""

import pytest

from official_ext.common.errors import UserError
from official_ext.data.readers.detection import voc
from official_ext.data.readers.detection.label_map import read_label_map
from official_ext.data.source import BadFileError

BOX = "<bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox>"


def annotation(name, declared):
    head = f'<?xml version="1.0" encoding="{declared}"?>' if declared else ""
    return f"{head}<annotation><!-- note --><object><name>{name}</name>{BOX}</object></annotation>"


@pytest.mark.parametrize("above", ["", "\r\n"])
@pytest.mark.parametrize(
    ("name", "declared", "real"),
    [
        ("猫", "GBK", "gbk"),
        ("猫", "Shift_JIS", "shift_jis"),
        ("é", "latin-1", "latin-1"),
        ("é", "windows-1252", "cp1252"),
        ("猫", "GBK", "utf-8"),
        ("é", "ISO-8859-1", "utf-8-sig"),
        ("猫", "utf-8", "utf-16"),
        ("猫", "", "utf-16"),
    ],
)
def test_a_voc_file_is_read_in_its_real_encoding(tmp_path, above, name, declared, real):
    (tmp_path / "a.xml").write_bytes((above + annotation(name, declared)).encode(real))
    assert [(box.name, box.corners) for box in voc.parse(str(tmp_path / "a.xml")).boxes] == [(name, (1, 2, 3, 4))]


@pytest.mark.parametrize(
    "data",
    [b"", b" \n", b"<?xml version='1.0'?>", annotation("é", "").encode("cp1252"), annotation("a&b", "").encode()],
    ids=["empty", "blank", "no root", "undeclared", "ampersand"],
)
def test_a_broken_voc_file_is_not_repaired(tmp_path, data):
    (tmp_path / "a.xml").write_bytes(data)
    with pytest.raises(BadFileError, match="not valid XML"):
        voc.parse(str(tmp_path / "a.xml"))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("item { id: 010, name: 'b' },\nitem: { name: \"a\"; id: 08 }", {8: "a", 10: "b"}),
        (r'item { id: 1 name: "caf\303\251" } item { id: 2 name: "a \"b\"" }', {1: "café", 2: 'a "b"'}),
        ("item { id: 1 name: 'a'  # name: 'old'\n}", {1: "a"}),
        ("item { keypoints { id: 0 label: 'nose' } name: '/m/1' id: 5 display_name: 'é' }", {5: "é"}),
        ("node { name: 'graph' }", {}),
    ],
)
def test_label_maps(tmp_path, text, names):
    (tmp_path / "a.pbtxt").write_text(text)
    assert read_label_map(str(tmp_path / "a.pbtxt")) == names


@pytest.mark.parametrize(
    "text",
    ["item { id: 1 }", "item { name: 'a' }", "item { id: 1 name: 'a' }" * 2, "item { id: x }", "item {" * 5000],
    ids=lambda text: text[:20],
)
def test_a_bad_label_map_is_named(tmp_path, text):
    (tmp_path / "a.pbtxt").write_text(text)
    with pytest.raises(UserError, match=r"a\.pbtxt"):
        read_label_map(str(tmp_path / "a.pbtxt"))
