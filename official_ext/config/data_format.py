"""`task.data.format`: a reader's name, with that reader's options."""

import copy
import dataclasses
import functools
import typing
from typing import Any

from official_ext.common.reader_registry import AUTO, READERS
from official_ext.config.choice import Choice
from official_ext.config.fields import keys_of, setting


@dataclasses.dataclass
class FormatConfig(Choice):
    """A reader's options are a plain dataclass, so that its module needs no TensorFlow. Its block is made from that."""

    registry = READERS

    type: str = setting(AUTO, "The reader; `auto` lets the files decide. `task.data.format=NAME` is short for it.")

    @classmethod
    def block_class(cls, name: str, key: str = "type") -> Any:
        options = None if name == AUTO else READERS.require(name, key).config
        return _block_class(options) if options else FormatConfig

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in keys_of(self) if name != "type"}

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(FormatConfig.of, self.type, **copy.deepcopy(self.options())), ()


@functools.cache
def _block_class(options: Any) -> Any:
    hints = typing.get_type_hints(options)
    fields = [(field.name, hints[field.name], copy.copy(field)) for field in dataclasses.fields(options)]
    return dataclasses.make_dataclass(options.__name__, fields, bases=(FormatConfig,))
