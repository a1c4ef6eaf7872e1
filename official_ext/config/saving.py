"""The format of params.yaml."""

import re
from typing import Any

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError
from official_ext.config.length import with_settings
from official_ext.config.migrations import FORMAT_VERSION, upgrade
from official_ext.config.schema import ExperimentConfig

_DERIVED_NOTE = "# These follow the length of the run: they are worked out again unless you change them above.\n"


def without_credentials(uri: str) -> str:
    """A URI with no user, password or query, for files and logs."""
    return re.sub(r"(?<=://).*@", "", uri).partition("?")[0]


def to_yaml(config: ExperimentConfig, derived: dict[str, Any] | None = None) -> str:
    """The config as plain YAML, with the values from `derived_settings` filled in and listed."""
    values = files.plain(with_settings(config, derived or {}).as_dict())
    values["tracking"]["mlflow"] = without_credentials(values["tracking"]["mlflow"])
    text = safe_yaml.dump({"format_version": FORMAT_VERSION, "experiment": config.experiment, **values})
    return text + _DERIVED_NOTE + safe_yaml.dump({"derived": derived}) if derived else text


def check_format_version(version: Any, origin: files.PathLike) -> None:
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise UserError(
            f"{origin}: format_version is {version!r}, but this release reads up to {FORMAT_VERSION}."
            " Upgrade official-ext."
        )


def as_settings(document: dict[str, Any], origin: str) -> dict[str, Any]:
    """Takes what `to_yaml` added out of a document, so that only settings remain, in the current format."""
    version = document.pop("format_version", FORMAT_VERSION)
    check_format_version(version, origin)
    upgrade(document, version)
    derived = document.pop("derived", None) or {}
    if not isinstance(derived, dict):
        raise UserError(f"{origin}: derived: expected a block of keys. Remove it.")
    for key, value in derived.items():
        *parents, name = str(key).split(".")
        block: Any = document
        for parent in parents:
            block = block.get(parent) if isinstance(block, dict) else None
        if isinstance(block, dict) and block.get(name) == value:
            block[name] = None
    return document
