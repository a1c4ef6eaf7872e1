"""Encodings of VOC files."""

import pytest

from official_ext.data.readers import voc
from official_ext.data.source import BadFileError
from tests.data.readers.writers import rules_of_format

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
        ("猫", "utf-16", "utf-8"),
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


def test_a_wrong_declaration_is_named_but_for_a_stored_run(tmp_path):
    path = tmp_path / "a.xml"
    path.write_bytes(annotation("猫", "GBK").encode())
    with pytest.raises(BadFileError, match="not valid XML in GBK"):
        voc.parse(str(path))
    for real in ("utf-8", "gbk"):
        path.write_bytes(annotation("猫", "GBK").encode(real))
        assert voc.parse(str(path), rules_of_format(2)).boxes[0].name == "猫"
