"""What to suggest in place of a key that does not exist."""

from collections.abc import Iterator, Sequence
from typing import Any

from official.modeling import hyperparams

from official_ext.common.errors import suggest
from official_ext.config import short_flags
from official_ext.config.fields import keys_of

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
