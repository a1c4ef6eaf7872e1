"""Parts that are chosen by name. The shipped ones register just as a plug-in's do."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from official_ext.common.errors import UserError, suggest

Part = TypeVar("Part")
Decorated = TypeVar("Decorated")


@dataclasses.dataclass(frozen=True)
class Entry(Generic[Part]):
    """`config` is the class of the part's own config block, if it has one."""

    part: Part
    config: type | None = None


def _definition(part: Any) -> tuple[str, str]:
    named = part if hasattr(part, "__qualname__") else type(part)
    return named.__module__, named.__qualname__


class Registry(Mapping[str, Entry[Part]]):
    """Entries by name, in the order of registration. `what` is the parts' word in messages, such as `backbone`."""

    # Every registry, so that an error can be traced to the part that raised it.
    ALL: ClassVar[list["Registry[Any]"]] = []

    def __init__(self, what: str) -> None:
        self.what = what
        self._entries: dict[str, Entry[Part]] = {}
        Registry.ALL.append(self)

    def __getitem__(self, name: str) -> Entry[Part]:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, name: str, part: Part, config: type | None = None) -> None:
        """A name is taken once, except by the same definition, as when a notebook's cell runs again."""
        if not isinstance(name, str) or not name:
            raise UserError(f"A {self.what} is registered under a name, but {name!r} was given. Pass the name first.")
        if name in self and (owner := _definition(self[name].part)) != _definition(part):
            raise UserError(f"The {self.what} '{name}' is already registered, by {owner[1]}. Choose another name.")
        self._entries[name] = Entry(part, config)

    def remove(self, name: str) -> None:
        del self._entries[name]

    def register(self, name: str, config: type | None = None) -> Callable[[Decorated], Decorated]:
        """`add` as a decorator, for a class or a function."""

        def decorate(part: Any) -> Any:
            self.add(name, part, config)
            return part

        if not isinstance(name, str):  # The decorator was written with no arguments.
            decorate(name)
        return decorate

    def require(self, name: str, key: str) -> Entry[Part]:
        """The entry, or a UserError that begins with `key`: the config key or flag that gave the name."""
        if name not in self:
            raise UserError(
                f"{key}: '{name}' is not a registered {self.what}. {suggest(str(name), self)}"
                " For one of your own, pass --import with the file that registers it."
            )
        return self[name]


# The value of task.data.format that leaves the choice to the files.
AUTO = "auto"

READERS: Registry[Any] = Registry("reader")
