"""Kinds as JSON, in the metadata of runs and exports."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.kinds.base import Declared, Kind
from official_ext.kinds.registry import KINDS, name_of
from official_ext.kinds.values import Values


def to_json(declared: Declared) -> list[dict[str, Any]] | None:
    if declared is None:
        return None
    if not isinstance(declared, list | tuple) or not all(isinstance(kind, Kind) for kind in declared):
        raise UserError(f"A task's kinds are a tuple of instances, such as (kinds.Mask(),), not {declared!r}.")
    return [{"kind": name_of(kind), "settings": dataclasses.asdict(kind)} for kind in declared]


def describe(label_kinds: Declared, output_kinds: Declared) -> dict[str, Any]:
    """The entries that metadata holds."""
    return {"label_kinds": to_json(label_kinds), "output_kinds": to_json(output_kinds)}


def _entries(metadata: Mapping[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    try:
        return [(str(each["kind"]), dict(each["settings"])) for each in metadata.get("output_kinds") or ()]
    except (KeyError, TypeError, ValueError):
        raise UserError("metadata.json: `output_kinds` is damaged. Export the run again.") from None


def unregistered(metadata: Mapping[str, Any]) -> list[str]:
    """The kinds of a model's outputs that a plug-in has yet to register."""
    return [name for name, _ in _entries(metadata) if name not in KINDS]


def output_kinds(metadata: Mapping[str, Any]) -> Declared:
    """An export runs without its task's code, so the outputs of a kind that is not registered are plain values."""
    if metadata.get("output_kinds") is None:
        return None
    try:
        kinds = [KINDS[name].part(**settings) for name, settings in _entries(metadata) if name in KINDS]
    except TypeError as error:
        raise UserError(f"metadata.json: `output_kinds` has other settings ({error}). Export the run again.") from None
    if missing := unregistered(metadata):
        log.warning(
            "The kind '%s' is not registered, so its outputs are written as plain values, and not drawn."
            " Pass --import with the file that registers it.",
            "', '".join(missing),
        )
        claimed = {name for kind in kinds for name in kind.output_fields}
        kinds.append(Values([name for name in metadata["outputs"] if name not in claimed]))
    return kinds
