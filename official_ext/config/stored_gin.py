"""Checks the gin bindings that a run has stored, before gin sees them. They must not load code by themselves."""

import inspect
import os
import shlex
import sys
import tokenize
from collections.abc import Collection, Sequence
from typing import Any

from gin import config_parser

from official_ext.common import files, safe_yaml
from official_ext.common.errors import UserError

_DYNAMIC_REGISTRATION = "__gin__.dynamic_registration"
_MOST_INCLUDES = 100


class _Selectors(config_parser.ParserDelegate):
    """Collects what `@name` refers to, without looking it up."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> None:
        self.found.append(scoped_configurable_name.rpartition("/")[2])

    def macro(self, macro_name: str) -> None:
        return None


def _home_of(selector: str, symbols: dict[str, Any]) -> str | None:
    """The module that defines what a selector names under dynamic registration."""
    root, *attributes = selector.split(".")
    found = symbols.get(root)
    for name in attributes:
        # A plain getattr could make a lazy module import something.
        found = inspect.getattr_static(found, name, None)
    return None if found is None else getattr(found, "__module__", None) or symbols[root].__name__


def _read(text: str, passed: Collection[str]) -> tuple[list[str], list[str]]:
    """The modules that one gin text needs and the user has not passed, and the files that it includes."""
    selectors = _Selectors()
    statements = list(config_parser.ConfigParser(text, selectors))
    includes = [each.filename for each in statements if isinstance(each, config_parser.IncludeStatement)]
    imports = [each for each in statements if isinstance(each, config_parser.ImportStatement)]
    modules = [each for each in imports if each.module != _DYNAMIC_REGISTRATION]
    missing = [each.module for each in modules if each.module not in sys.modules]
    if missing or len(modules) == len(imports):
        return missing, includes
    # Dynamic registration can call anything that a loaded module holds, such as os.system.
    symbols = {
        each.bound_name(): sys.modules[each.module if each.is_from or each.alias else each.bound_name()]
        for each in modules
    }
    for each in statements:
        is_binding = isinstance(each, config_parser.BindingStatement) and each.arg_name
        if is_binding or isinstance(each, config_parser.BlockDeclaration):
            selectors.found.append(each.selector)
    names = [name for name in selectors.found if name.partition(".")[0] != "gin"]
    if unknown := [name for name in names if not _home_of(name, symbols)]:
        raise ValueError(f"'{unknown[0]}' is not in a module that they import")
    homes = [str(_home_of(name, symbols)) for name in names]
    return [home for home in homes if not any(f"{home}.".startswith(f"{name}.") for name in passed)], includes


def require_no_imports(bindings: Sequence[str], origin: files.PathLike, passed: Collection[str]) -> None:
    """Refuses bindings that would import a module, or call into one that is not among those `passed` to --import."""
    pending, missing, count = ["\n".join(bindings)], [], 0
    while pending:
        try:
            modules, includes = _read(pending.pop(), passed)
        except (SyntaxError, ValueError, RecursionError, tokenize.TokenError) as error:
            raise UserError(f"{origin}: its gin bindings cannot be read ({error}). Correct them there.") from None
        missing += modules
        if (count := count + len(includes)) > _MOST_INCLUDES:
            raise UserError(f"{origin}: its gin bindings include more than {_MOST_INCLUDES} files. Correct them there.")
        for name in includes:
            # Gin would go on to look in Python packages, importing them as it looks.
            if not os.path.isfile(name):
                raise UserError(
                    f"{origin}: its gin bindings include '{name}', which is not a file here. Work from the folder"
                    " that has it, or put its bindings in place of the include."
                )
            pending.append(files.read_text(name, safe_yaml.MAX_BYTES))
    if missing:
        flags = shlex.join(f"--import={name}" for name in dict.fromkeys(missing))
        raise UserError(
            f"{origin}: its gin bindings load code, which a stored run may not do by itself."
            f" If you trust the run and that code, pass {flags}"
        )
