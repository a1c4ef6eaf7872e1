"""The names, arguments and flags that the released manual promised are still there.

The lists in tests/fixtures/released_api/ were taken from that release. Never regenerate them.
"""

import functools
import importlib
import inspect
import re
from pathlib import Path

from official_ext.cli.verbs import VERBS
from official_ext.config import Config

RELEASED = Path(__file__).parent / "fixtures/released_api"


def check_name(line):
    """Raises if the name is gone, or a call that was valid no longer is."""
    module, name, arguments = re.fullmatch(r"([\w.]+):([\w.]+)(?:\((.*)\))?", line).groups()
    found = functools.reduce(getattr, name.split("."), importlib.import_module(module))
    if arguments is None:
        return
    arguments = arguments.split(", ") if arguments else []
    names = [each.rstrip("=") for each in arguments if each != "*"]
    if inspect.isclass(found) and issubclass(found, Config):
        assert not (gone := set(names) - set(found().as_dict())), f"no keys {gone}"
        return
    signature, positional = inspect.signature(found), names[: [*arguments, "*"].index("*")]
    signature.bind(**dict.fromkeys(names))
    signature.bind(**dict.fromkeys(each for each in arguments if each.isidentifier()))
    bound = signature.bind(*positional).arguments
    assert list(bound) == list(bound.values()), "the order changed"


def test_every_released_name_is_at_its_path_and_takes_its_arguments():
    broken = []
    for line in (RELEASED / "names.txt").read_text().splitlines()[1:]:
        try:
            check_name(line)
        except (ImportError, AttributeError, TypeError, AssertionError) as error:
            broken.append(f"{line}: {error}")
    assert not broken, "\n".join(broken)


def test_every_released_flag_is_there():
    for verb, *flags in map(str.split, (RELEASED / "flags.txt").read_text().splitlines()):
        assert set(flags) <= set(VERBS[verb].flags()), verb
