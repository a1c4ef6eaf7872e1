"""Imports code that registers parts: installed plug-ins, and the modules and files that the user names."""

import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from official_ext.common import files, plugin_errors
from official_ext.common.errors import UserError
from official_ext.common.logs import log

PLUGIN_GROUP = "official_ext.plugins"
_FILE_MODULE_PREFIX = "official_ext_import_"

_passed: set[str] = set()


@functools.cache
def load_installed() -> None:
    for plugin in importlib.metadata.entry_points(group=PLUGIN_GROUP):
        try:
            plugin.load()
        except Exception as error:
            cause = plugin_errors.describe(error) or repr(error)
            log.warning("The plug-in %s (%s) failed to load: %s", plugin.name, plugin.value, cause)


def _import_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"--import: there is no file {path}.")
    # Two files may both be called task.py, and importing one twice would register its names twice.
    name = f"{_FILE_MODULE_PREFIX}{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
    try:
        spec.loader.exec_module(sys.modules[name])
    except BaseException:
        del sys.modules[name]
        raise


def _import_module(name: str) -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"--import={name}: {error}. Give an importable module or a .py file.") from None


def load(imports: Sequence[files.PathLike]) -> list[str]:
    """Imports what `--import` names. Returns `imports`, with files as absolute paths."""
    resolved = [str(Path(name).resolve()) if name.endswith(".py") else name for name in map(str, imports)]
    for name in resolved:
        if name.endswith(".py"):
            _import_file(Path(name))
        else:
            _import_module(name)
    _passed.update(resolved)
    return resolved


def passed() -> frozenset[str]:
    """The modules and files that the user has asked this process to import."""
    return frozenset(_passed)


def imported_files() -> dict[str, str]:
    """The path of each module that was imported from a file, by the module's name."""
    return {
        name: str(each.__file__) for name, each in sys.modules.copy().items() if name.startswith(_FILE_MODULE_PREFIX)
    }


def import_name(definition: type) -> str:
    """What to give `--import` to get a class defined: its module, or the file if that was run or imported by path."""
    module = definition.__module__
    by_path = module == "__main__" or module.startswith(_FILE_MODULE_PREFIX)
    return str(getattr(sys.modules.get(module), "__file__", module)) if by_path else module
