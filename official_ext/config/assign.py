"""Sets config keys, checking each name and type against the dataclasses at every depth."""

import collections.abc
import contextlib
import dataclasses
import functools
import math
import re
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any

from official.modeling import hyperparams

from official_ext.common import safe_yaml
from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log
from official_ext.config import short_flags
from official_ext.config.fields import Choice, Config, keys_of, rule_of

_MOST = 5


def _full_keys(block: Any, prefix: str = "") -> Iterator[str]:
    """Every key and block below `block`. Of the alternatives in a block, only the chosen one."""
    is_one_of = isinstance(block, hyperparams.OneOfConfig)
    for name in ["type", *filter(None, [block.type])] if is_one_of else keys_of(block):
        yield prefix + name
        if isinstance(inner := vars(block).get(name), hyperparams.ParamsDict):
            yield from _full_keys(inner, f"{prefix}{name}.")


def _ending_with(keys: Sequence[str], typed: str) -> list[str]:
    """Those that end with whole names come first, then those that end with a name's last words; the shallow first."""
    return [key for mark in "._" for key in sorted(keys, key=lambda key: key.count(".")) if key.endswith(mark + typed)]


def advice(config: Any, block: Any, key: str, path: Sequence[str | int]) -> str:
    """A sentence or two for `path`, whose first name `block` lacks. `block` is at `key` in `config`, or None."""
    names = [part for part in path if isinstance(part, str)]
    near = list(_full_keys(block, f"{key}." if key else ""))
    everywhere = [] if config is None else list(_full_keys(config))
    found = _ending_with(near, ".".join(names)) or _ending_with(everywhere, ".".join(names))
    *others, last = [f"'{each}'" for each in found[:_MOST]] or [""]
    flag = f" There is also the flag --{names[-1]}." if names[-1] in short_flags.FLAGS else ""
    if not found:
        return suggest(names[0], keys_of(block)) + flag
    return f"Did you mean {', '.join(others)}{' or ' * bool(others)}{last}?{flag}"


_PART = re.compile(r"([^.\[\]]+)((?:\[\d+\])*)")
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_hints: Any = functools.cache(typing.get_type_hints)
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
# Keys to which Model Garden's own experiments give values that their annotations forbid.
_AS_MODEL_GARDEN_USES_THEM: dict[str, Any] = {
    "input_size": list[int | None],
    "include_in_weight_decay": list[str] | str,
}
# Lists that begin with a height and a width, for which one number may stand.
_SIZES = ("input_size", "output_size", "crop_size")


@dataclasses.dataclass(frozen=True)
class Unparsed:
    """The text after `key=` in an override. What it means depends on the key's type."""

    text: str


def split_key(key: str) -> list[str | int]:
    """`a.b[0].c` as ["a", "b", 0, "c"]."""
    path: list[str | int] = []
    for part in key.split("."):
        match = _PART.fullmatch(part.strip())
        if not match:
            raise UserError(f"'{key}' is not a config key. Keys look like task.model.input_size[0].")
        path += [match[1], *map(int, re.findall(r"\d+", match[2]))]
    return path


@dataclasses.dataclass(frozen=True)
class _Postponed:
    """A value for `path` within the Choice block at `key`."""

    block: Choice
    key: str
    path: list[str | int]
    value: Any


@dataclasses.dataclass
class Layer:
    """One file or override. Its keys within a Choice wait for `settle`, as a later layer may choose another part.

    Attributes:
        origin: What its errors and warnings begin with, if anything.
        assigned: The dotted keys that it has set.
        values: What it set them to.
        faults: For each key that it gave a value, what is wrong with the value, or None. `settle` reports
            those that no later layer replaces.
    """

    origin: str = ""
    assigned: set[str] = dataclasses.field(default_factory=set)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    postponed: list[_Postponed] = dataclasses.field(default_factory=list)
    faults: dict[str, str | None] = dataclasses.field(default_factory=dict)
    config: Any = None

    def apply(self, config: Any, values: collections.abc.Mapping[Any, Any], prefix: str = "") -> None:
        """Sets `values`, which may be nested or have dotted keys."""
        self.config = None if prefix else config
        with self.naming_errors():
            _assign_all(config, values, prefix, self)

    @property
    def postponed_values(self) -> dict[str, Any]:
        """By dotted key, as they were given."""
        return {".".join([each.key, *map(str, each.path)]): each.value for each in self.postponed}

    def named(self, message: object) -> str:
        return f"{self.origin}: {message}" if self.origin else str(message)

    @contextlib.contextmanager
    def naming_errors(self) -> collections.abc.Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(self.named(error)) from None


def assign(config: Any, values: collections.abc.Mapping[Any, Any], prefix: str = "") -> set[str]:
    """Applies one layer of `values`. Returns the dotted keys that it set."""
    layer = Layer()
    layer.apply(config, values, prefix)
    settle([layer])
    return layer.assigned


def settle(layers: collections.abc.Sequence[Layer]) -> None:
    """Ends the layering: sets the postponed keys, and raises UserError for a wrong value that still stands."""
    _settle_choices(layers)
    standing: dict[str, str] = {}
    for layer in layers:
        for key, fault in layer.faults.items():
            standing = {old: text for old, text in standing.items() if not f"{old}.".startswith((f"{key}.", f"{key}["))}
            if fault:
                standing[key] = layer.named(fault)
    if standing:
        raise UserError(next(iter(standing.values())))


def _settle_choices(layers: collections.abc.Sequence[Layer]) -> None:
    """Sets the postponed keys: each block's last `type`, then the keys that were not given for another part."""
    while first := next((each for layer in layers for each in layer.postponed), None):
        block, given = first.block, []
        for layer in layers:
            own = [each for each in layer.postponed if each.block is block]
            layer.postponed = [each for each in layer.postponed if each.block is not block]
            given.append((layer, _chosen_name(layer, own), [each for each in own if each.path != ["type"]]))
        if names := [name for _, name, _ in given if name is not None]:
            block.choose(names[-1])
        for layer, name, own in given:
            is_for_this_part = name is None or block.block_class(name) is block.block_class(block.type)
            for each in own:
                if is_for_this_part or each.path[0] in block.shared_keys:
                    _assign_postponed(layer, each)


def _chosen_name(layer: Layer, own: list[_Postponed]) -> str | None:
    """The `type` that a layer gives a block, if it gives one."""
    for each in reversed(own):
        if each.path == ["type"]:
            with layer.naming_errors():
                name = str(_assign_path("", str, [], each.value, f"{each.key}.type", layer))
                if name != each.block.type:
                    each.block.block_class(name, f"{each.key}.type")
            return name
    return None


def _assign_postponed(layer: Layer, each: _Postponed) -> None:
    block, name = each.block, each.path[0]
    others = (getattr(entry.config, "__dataclass_fields__", ()) for entry in block.registry.values())
    if name not in keys_of(block) and any(name in fields for fields in others):
        log.warning("%s", layer.named(f"{each.key}.{name} has no effect while {each.key}.type is {block.type}."))
        return
    with layer.naming_errors():
        _assign_key(block, each.path, each.value, each.key, layer)


def _assign_all(block: Any, values: collections.abc.Mapping[Any, Any], prefix: str, layer: Layer) -> None:
    for key, value in values.items():
        _assign_path(block, type(block), split_key(str(key)), value, prefix, layer)


def _options(hint: Any) -> list[Any]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return list(typing.get_args(hint)) if is_union else [hint]


def _block_type(hint: Any) -> type | None:
    blocks = [option for option in _options(hint) if isinstance(option, type) and issubclass(option, Config)]
    return blocks[0] if blocks else None


def _item_hint(hint: Any) -> Any:
    """The type of a list's items, or None if `hint` admits no list."""
    for option in _options(hint):
        if (typing.get_origin(option) or option) in (list, tuple, collections.abc.Sequence):
            return (typing.get_args(option) or [Any])[0]
    return Any if hint is Any else None


def _field_hint(block: Any, name: str) -> Any:
    hint = _hints(type(block)).get(name, Any)
    field = getattr(block, "__dataclass_fields__", {}).get(name)
    owner = next((cls for cls in type(block).__mro__ if name in vars(cls).get("__annotations__", ())), type(block))
    if owner.__module__.startswith("official."):
        hint = _AS_MODEL_GARDEN_USES_THEM.get(name, hint)
    # Model Garden often writes `size: int = None`.
    nullable = field is not None and field.default is None and hint is not Any
    return typing.Optional[hint] if nullable else hint  # noqa: UP045


def _assign_path(current: Any, hint: Any, path: list[str | int], value: Any, key: str, layer: Layer) -> Any:
    """Returns `current` with `value` put at `path`. Blocks are changed in place."""
    text = value.text if isinstance(value, Unparsed) else value
    if not path and isinstance(current, Choice) and isinstance(text, str) and not text.startswith("{"):
        path = ["type"]  # A part's name stands for its block.
    if not path:
        layer.assigned.add(key)
        layer.values[key] = _convert(value, hint, current, key, layer)
        return layer.values[key]
    step, rest = path[0], path[1:]
    if isinstance(step, int):
        if not isinstance(current, list | tuple) or step >= len(current):
            raise UserError(f"{key}[{step}]: no such item in {current!r}. Give the whole list instead.")
        items = list(current)
        items[step] = _assign_path(items[step], _item_hint(hint), rest, value, f"{key}[{step}]", layer)
        return items
    block = _as_block(current, hint)
    if block is None:
        raise UserError(f"{key}.{step}: unknown key; {key} takes {_describe(hint)}, not further keys.")
    if isinstance(block, Choice):
        layer.postponed.append(_Postponed(block, key, path, value))
    else:
        _assign_key(block, path, value, key, layer)
    return block


def _assign_key(block: Any, path: list[str | int], value: Any, key: str, layer: Layer) -> None:
    step, rest = str(path[0]), path[1:]
    child = f"{key}.{step}" if key else step
    if step not in keys_of(block):
        raise UserError(f"{child}: unknown key. {advice(layer.config, block, key, path)}")
    current, hint = vars(block)[step], _field_hint(block, step)
    if step in _SIZES and not rest and _item_hint(hint) not in (None, Any) and int not in _options(hint):
        value = _as_square(value, step, current)
    is_whole_value = not rest and not isinstance(current, hyperparams.ParamsDict) and not _block_type(hint)
    try:
        result = _assign_path(current, hint, rest, value, child, layer)
        _check_value(block, step, result, child)
    except UserError as error:
        if not is_whole_value:
            raise
        layer.faults[child] = str(error)
        return
    if is_whole_value or result is None:
        layer.faults[child] = None
    # Not setattr, which merges lists of blocks and refuses lists of lists.
    vars(block)[step] = result


def _as_square(value: Any, name: str, current: Any) -> Any:
    """One number as a height and a width, with the channels that followed them. Any other value stays as it is."""
    side = safe_yaml.parse(value.text, name) if isinstance(value, Unparsed) and value.text.isdecimal() else value
    if isinstance(side, bool) or not isinstance(side, int) or len(current or ()) > 3:
        return value
    # Model Garden's templates leave the list empty, and need the channels.
    return [side, side, *([3] if name == "input_size" and current == [] else (current or [])[2:])]


def _check_value(block: Any, name: str, value: Any, key: str) -> None:
    if rule := rule_of(block, name):
        rule.check(value, key)
    if isinstance(block, hyperparams.OneOfConfig) and name == "type" and value is not None:
        branches = [each for each in keys_of(block) if each != "type"]
        if value not in branches:
            raise UserError(f"{key}: '{value}' is not valid. {suggest(value, branches)}")


def _as_block(current: Any, hint: Any) -> Any:
    if isinstance(current, hyperparams.ParamsDict):
        return current
    block_type = _block_type(hint)
    return block_type() if block_type else None


def _describe(hint: Any) -> str:
    def one(option: Any) -> str:
        if option is type(None):
            return "null"
        return _KINDS.get(option) or ("a block of keys" if _block_type(option) else "a list")

    return " or ".join(dict.fromkeys(map(one, _options(hint))))


def _convert_text(text: str, hint: Any, current: Any, key: str, layer: Layer) -> Any:
    takes_text = str in _options(hint) or hint is Any
    try:
        parsed = None if text in ("None", "none") and type(None) in _options(hint) else safe_yaml.parse(text, key)
        if isinstance(parsed, str) and text[0] not in "'\"":
            parsed = text
        return _convert(parsed, hint, current, key, layer)
    except UserError:
        if takes_text:
            return text
        raise


def _convert(value: Any, hint: Any, current: Any, key: str, layer: Layer) -> Any:
    if isinstance(value, Unparsed):
        return _convert_text(value.text, hint, current, key, layer)
    options = _options(hint)
    if isinstance(value, collections.abc.Mapping):
        if (block := _as_block(current, hint)) is not None:
            _assign_all(block, value, key, layer)
            return block
    elif isinstance(value, list | tuple):
        if (item_hint := _item_hint(hint)) is not None:
            return [_convert(item, item_hint, None, f"{key}[{i}]", layer) for i, item in enumerate(value)]
    elif hint is Any:
        return value
    elif value is None or (value == "None" and type(None) in options):
        if type(None) in options:
            return None
        if isinstance(current, Config):
            return current  # A heading whose keys are all commented out.
        if str in options:
            return ""
    else:
        for option in sorted(options, key=lambda option: option is str):
            with contextlib.suppress(ValueError):
                return _convert_scalar(value, option)
    fix = " Put it in quotes, and it is kept as typed." * (hint is str and isinstance(value, bool | float))
    raise UserError(f"{key}: expected {_describe(hint)}, but found {value!r}.{fix}")


def _convert_scalar(value: Any, kind: Any) -> Any:
    if typing.get_origin(kind) is typing.Literal and value in typing.get_args(kind):
        return value
    if isinstance(value, bool):
        if kind is bool:
            return value
    elif isinstance(value, int | float):
        if kind is float and math.isfinite(value):
            return float(value)
        if kind is int and (isinstance(value, int) or value.is_integer()):
            return int(value)
        if kind is str and isinstance(value, int):
            return str(value)
    elif isinstance(value, str):
        if kind is str:
            return value
        if kind is bool and value.lower() in _SWITCHES:
            return _SWITCHES[value.lower()]
    raise ValueError(value)
