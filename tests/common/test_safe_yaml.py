import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-3", 0.001), ("1.5e3", 1500.0), ("null", None), ("~", None), ("no", "no"), ("010", "010"), ("1:30", "1:30")],
)
def test_scalars(text, value):
    found = safe_yaml.parse(f"key: {text}", "file")["key"]
    assert found == value and type(found) is type(value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: 1\nb: {c: 1, c: 2}", "line 2: duplicate key 'c'"),
        ("a: !!python/object/apply:os.getcwd []", "remove the tag"),
        (BOMB, "expands past"),
        ("a: &a [*a]", "expands past"),
        ("[" * 5000 + "]" * 5000, "levels deep"),
        ("a: [1,\nb: 2", "not valid YAML"),
        ("#" * (2 << 20), "limit"),
    ],
    ids=["duplicate", "tag", "aliases", "cycle", "depth", "syntax", "size"],
)
def test_refusals_name_the_file_and_the_cause(text, cause):
    with pytest.raises(UserError, match=f"^mine.yaml: .*{cause}"):
        safe_yaml.parse(text, "mine.yaml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_as_the_clean_one(tmp_path, encoding):
    (tmp_path / "a.yaml").write_bytes("name: café  \r\n\r\nsize: 3\r\n".encode(encoding))
    assert safe_yaml.read_mapping(tmp_path / "a.yaml") == {"name": "café", "size": 3}


scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text("0123456789e.-+_:nNoy ")
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.text("abc1e", min_size=1), scalars | st.lists(scalars)))
def test_what_is_written_reads_back(document):
    assert safe_yaml.parse(safe_yaml.dump(document), "file") == document


def test_a_failed_write_keeps_the_old_file(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(RuntimeError), files.atomic_path(tmp_path / "a") as partial:
        partial.write_text("half")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]
