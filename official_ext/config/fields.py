"""Declaring config keys, with their documentation and valid values, and blocks that choose a registered part."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

from official.modeling import hyperparams

from official_ext.common.errors import UserError
from official_ext.common.registry import Registry
from official_ext.common.settings import Rule as Rule
from official_ext.common.settings import setting as setting

Config = hyperparams.Config


def section(factory: Callable[[], Any]) -> Any:
    """A dataclass field that holds a block of further keys."""
    return dataclasses.field(default_factory=factory)


def rule_of(config: Any, name: str) -> Rule | None:
    """A key's Rule. A subclass that only changes the default keeps its parent's."""
    for cls in type(config).__mro__:
        field = getattr(cls, "__dataclass_fields__", {}).get(name)
        if field is not None and "rule" in field.metadata:
            return field.metadata["rule"]
    return None


def keys_of(config: Any) -> list[str]:
    return [name for name in vars(config) if not name.startswith("_")]


@dataclasses.dataclass
class Choice(hyperparams.Config):
    """The base of one registry's blocks sets `registry`; each part's block is a subclass of that base.

    Setting `type` turns the block into the chosen part's, with that part's defaults. Parts that share a
    config class keep each other's values.

    Attributes:
        shared_keys: Keys that mean the same for every part that has them, and so keep their values.
    """

    registry: ClassVar[Registry[Any]]
    shared_keys: ClassVar[tuple[str, ...]] = ()

    type: str = setting("", "The name that it is registered under.")

    @classmethod
    def block_class(cls, name: str, key: str = "type") -> Any:
        """The class of a part's block: the one that it was registered with, or else the registry's base."""
        base = next(each for each in cls.__mro__ if "registry" in vars(each))
        chosen = cls.registry.require(name, key).config or base
        if not issubclass(chosen, base):
            raise UserError(f"{key}: the config of the {cls.registry.what} '{name}' must subclass {base.__name__}.")
        return chosen

    @classmethod
    def of(cls, name: str, **values: Any) -> Any:
        """A part's block, with `values` in place of its defaults."""
        return cls.block_class(name)(type=name, **values)

    def choose(self, name: str, key: str = "type") -> None:
        """Sets `type`. It works in place, because Model Garden's `override` and `setattr` must do it too."""
        if name == self.type:
            return
        chosen = self.block_class(name, key)
        if self.type not in self.registry or chosen is not self.block_class(self.type):
            fresh = vars(chosen()) | {key: value for key, value in vars(self).items() if key in chosen.shared_keys}
            object.__setattr__(self, "__class__", chosen)
            self.__dict__.clear()
            self.__dict__.update(fresh)
        self.__dict__["type"] = name

    def _set(self, name: str, value: Any) -> None:
        if name == "type" and "type" in vars(self):
            self.choose(value)
        else:
            super()._set(name, value)

    def _override(self, values: dict[str, Any], is_strict: bool = True) -> None:
        self.choose(values.get("type", self.type))
        super()._override(values, is_strict)
