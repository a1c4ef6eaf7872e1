"""The forms of `--params_override`: key=value pairs, YAML or JSON text, a file, or a dict."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from official_ext.common import safe_yaml
from official_ext.common.arguments import Overrides
from official_ext.common.errors import UserError
from official_ext.config import keys
from official_ext.config.assign import Unparsed

_KEY = re.compile(r"\s*([A-Za-z_][\w.\[\]]*)\s*=")
_ORIGIN = "--params_override"


def _split_pairs(text: str) -> list[str]:
    """Cuts at each comma that is outside quotes and is followed by `key=`."""
    pairs, start, quote, previous = [], 0, "", ""
    for position, character in enumerate(text):
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and previous in "=[,{:":
            quote = character
        elif character == "," and _KEY.match(text, position + 1):
            pairs.append(text[start:position])
            start = position + 1
        if not character.isspace():
            previous = character
    return [*pairs, text[start:].rstrip().removesuffix(",")]


def parse_overrides(overrides: Overrides) -> Mapping[str, Any]:
    """Returns a mapping for `assign`."""
    if not isinstance(overrides, str):
        return overrides
    if not overrides.strip():
        return {}
    if os.path.isfile(overrides):
        return safe_yaml.read_mapping(overrides)
    if _KEY.match(overrides):
        values = {}
        for pair in _split_pairs(overrides):
            key, _, text = (part.strip() for part in pair.partition("="))
            if key in values:
                raise UserError(f"{_ORIGIN}: {key} is given twice; keep one.")
            values[key] = Unparsed(text)
        return values
    document = safe_yaml.parse(overrides, _ORIGIN)
    if not isinstance(document, dict):
        raise UserError(f"{_ORIGIN}: '{overrides}' is not key=value pairs, a YAML mapping or an existing file.")
    return document


def parsed_value(key: str, given: Any) -> Any:
    return safe_yaml.parse(given.text, key) if isinstance(given, Unparsed) else given


def by_dotted_key(layers: Sequence[Overrides]) -> dict[str, Any]:
    """The overrides as one flat mapping. A later layer wins."""
    settings = {}
    for layer in layers:
        for key, given in keys.flatten(parse_overrides(layer)).items():
            is_block = isinstance(value := parsed_value(key, given), dict)
            settings.update(keys.flatten(value, f"{key}.") if is_block else {key: given})
    return settings
