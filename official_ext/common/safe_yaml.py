"""The one reader of users' YAML: configs, overrides, data files and sweeps."""

import re
from collections.abc import Collection
from typing import Any

import yaml

from official_ext.common import files
from official_ext.common.errors import UserError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
BACKSLASH_ADVICE = (
    "In double quotes a backslash is an escape: write a Windows path in single quotes, or with forward slashes."
)

_TAG = "tag:yaml.org,2002:"
_INTEGER = re.compile(r"^[-+]?(?:0|[1-9][0-9_]*)$")
_FLOAT = re.compile(
    r"^(?:[-+]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.(?:inf|Inf|INF))"
    r"|\.(?:nan|NaN|NAN))$"
)
_BOOLEAN = re.compile(r"^(?:true|True|TRUE|false|False|FALSE)$")


class _Loader(yaml.SafeLoader):
    """Reads scalars as YAML 1.2 does, where 1e-3 is a number and `no`, 010 and dates are text."""


_REPLACED = {_TAG + kind for kind in ("bool", "int", "float", "timestamp", "value")}
_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}

# Model Garden writes this tag, in its own files too.
_Loader.add_constructor(_TAG + "python/tuple", _Loader.yaml_constructors[_TAG + "seq"])


class _Dumper(yaml.SafeDumper):
    """Quotes text that either YAML 1.1 or `_Loader` would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> Any:
        flat = not any(isinstance(item, dict | list | tuple) for item in data)
        return self.represent_sequence(_TAG + "seq", data, flow_style=flat)


for _kind, _pattern in (("bool", _BOOLEAN), ("int", _INTEGER), ("float", _FLOAT)):
    _Loader.add_implicit_resolver(_TAG + _kind, _pattern, list("-+.0123456789tTfF"))
    _Dumper.add_implicit_resolver(_TAG + _kind, _pattern, list("-+.0123456789tTfF"))
_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(tuple, _Dumper.represent_list)


def _check_tree(root: yaml.Node) -> None:
    """Walks the document as if its aliases were spelt out, within the limits."""
    pending = [(root, 1)]
    seen = 0
    while pending:
        node, depth = pending.pop()
        seen += 1
        if seen + len(pending) > MAX_VALUES or depth > MAX_DEPTH:
            raise yaml.YAMLError(f"expands past {MAX_VALUES:,} values or {MAX_DEPTH} levels deep; make it smaller")
        if isinstance(node, yaml.SequenceNode):
            pending.extend((child, depth + 1) for child in node.value)
        elif isinstance(node, yaml.MappingNode):
            keys = set()
            for key, child in node.value:
                where = f"line {key.start_mark.line + 1}"
                if not isinstance(key, yaml.ScalarNode):
                    raise yaml.YAMLError(f"{where}: a key must be plain text")
                if key.value in keys:
                    raise yaml.YAMLError(f"{where}: duplicate key '{key.value}'; keep one of them")
                keys.add(key.value)
                pending.append((child, depth + 1))


def _keep_as_typed(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode):
        if node.tag in (_TAG + "int", _TAG + "float", _TAG + "bool"):
            node.tag = _TAG + "str"
    else:
        for child in node.value:
            _keep_as_typed(child[1] if isinstance(node, yaml.MappingNode) else child)


def _hint(error: yaml.MarkedYAMLError) -> str:
    if "double-quoted" in str(error.context) and "escape" in str(error.problem):
        return f" {BACKSLASH_ADVICE}"
    return " Only plain YAML is read: remove the tag." if "constructor" in str(error.problem) else ""


def parse(text: str, origin: str, text_keys: Collection[str] = ()) -> Any:
    """Parses one YAML document. Errors begin with `origin`. Under `text_keys`, numbers are text as they were typed."""
    if len(text) > MAX_BYTES:
        raise UserError(f"{origin}: larger than the limit of {MAX_BYTES:,} bytes for YAML.")
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_tree(root)
        for key, value in root.value if isinstance(root, yaml.MappingNode) else ():
            if key.value.strip().lower() in text_keys:
                _keep_as_typed(value)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UserError(f"{origin}: {line}not valid YAML: {error.problem}.{_hint(error)}") from None
    except RecursionError:
        raise UserError(f"{origin}: nested more than {MAX_DEPTH} levels deep.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin}: {error}.") from None


def read_mapping(path: files.PathLike, text_keys: Collection[str] = ()) -> dict[Any, Any]:
    """Reads a YAML file of `key: value` lines. An empty file is an empty mapping."""
    document = parse(files.read_text(path, MAX_BYTES), str(path), text_keys)
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise UserError(f"{path}: expected 'key: value' lines, but found {type(document).__name__}.")
    return document


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
