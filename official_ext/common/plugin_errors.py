"""Says which plug-in an exception came from and what it was asked to do, with the user's own frames alone.

Nothing wraps a plug-in's calls: all of this is read from the exception, where it is reported.
"""

import ast
import contextlib
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from official_ext.common.errors import ReportedError
from official_ext.common.registry import Registry

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\][^/\\]+")
# Code that has no file of the user's behind it. A notebook's cell and a prompt's input are the user's.
_GENERATED = re.compile(r"^<(?!ipython|stdin)|__autograph_generated_file")
# An error in a tf.function has lost the frames of the traced code, which TensorFlow lists in its message instead.
_LISTED_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_QUOTES_ANOTHER = re.compile("in user code:|Exception encountered when calling layer")
_MOST_FRAMES = 20
# By the part of this package that was the last to call.
_ACTIVITIES = {
    "data/loader/": "making a batch",
    "data/readers/": "reading the data",
    "data/cache/": "reading the data",
    "config/": "building the config",
    "training/models.py": "building the task or its model",
    "training/trainer.py": "running a training step",
    "training/evaluator.py": "evaluating",
    "training/callbacks.py": "handling an event of the run",
    "serving/": "exporting",
    "inference/": "predicting",
}


class _Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_ours(self) -> bool:
        return os.path.abspath(self.file).startswith(_PACKAGE)


def _is_op_error(error: BaseException) -> bool:
    """Whether it is a `tf.errors.OpError`, which a graph raises as it runs."""
    return hasattr(error, "node_def")


def _from_first_of_ours(frames: list[_Frame]) -> list[_Frame]:
    """What comes before is the program that called us, which is no plug-in."""
    return frames[next((at for at, frame in enumerate(frames) if frame.is_ours), len(frames)) :]


def _frames(error: BaseException) -> list[_Frame]:
    """The outermost first."""
    walk = traceback.walk_tb(error.__traceback__)
    frames = _from_first_of_ours([_Frame(at.f_code.co_filename, line, at.f_code.co_name) for at, line in walk])
    if isinstance(error, SyntaxError) and error.filename:
        return [*frames, _Frame(error.filename, error.lineno or 1, "<module>")]
    listed = [_Frame(file, int(line), function) for file, line, function in _LISTED_FRAME.findall(str(error))]
    return frames + (_from_first_of_ours(listed) if _is_op_error(error) else listed)


def _users_files(frames: Sequence[_Frame]) -> set[str]:
    """Those outside Python and its libraries, and those of an installed package that uses official-ext."""
    files = {frame.file for frame in frames if not (frame.is_ours or _GENERATED.search(frame.file))}
    packages = {file: found[0] for file in files if (found := _INSTALLED.match(file))}
    plugins = {package for file, package in packages.items() if "official_ext" in "".join(linecache.getlines(file))}
    python = sysconfig.get_path("stdlib") + os.sep
    return {file for file in files if (packages[file] in plugins if file in packages else not file.startswith(python))}


def _definitions(frame: _Frame) -> list[str]:
    """The names of the classes and functions round a frame's line, the outermost first."""
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(frame.file))))
        named = (node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef))
        return [node.name for node in named if node.lineno <= frame.line <= (node.end_lineno or 0)]
    return []


def _roles(frame: _Frame) -> Iterator[str]:
    """What the class or function round a frame is to us, such as "loss 'focal'" or "task MyTask"."""
    modules = [
        each for each in sys.modules.copy().values() if getattr(each, "__dict__", {}).get("__file__") == frame.file
    ]
    for name in _definitions(frame)[:1]:
        defined: Any
        for defined in filter(None, (vars(each).get(name) for each in [*modules, sys.modules["__main__"]])):
            for registry in Registry.ALL:
                for key, entry in registry.items():
                    if defined is entry.part or defined is type(entry.part):
                        yield f"{registry.what} '{key}'"
            for base in getattr(defined, "__mro__", ()):
                if base.__module__.startswith(("official_ext.", "official.")):
                    yield f"{re.findall('[A-Z][^A-Z]*', base.__name__)[-1].lower()} {name}"


def _headline(frames: Sequence[_Frame], own: Sequence[_Frame]) -> str:
    if own[0].function == "<module>":
        return f"The plug-in {own[0].file} failed while it was imported."
    role, frame = next(((role, frame) for frame in own for role in _roles(frame)), (f"plug-in {own[0].file}", own[0]))
    callers = [os.path.abspath(each.file).removeprefix(_PACKAGE) for each in reversed(frames[: frames.index(own[0])])]
    activity = next((text for file in callers for part, text in _ACTIVITIES.items() if file.startswith(part)), None)
    call = ".".join(_definitions(frame)) or frame.function
    return f"The {role} failed in {call}(){f', while {activity}' if activity else ''}."


def _message(error: BaseException) -> str:
    """The exception as the plug-in raised it. AutoGraph and Keras raise new ones that quote it."""
    while _QUOTES_ANOTHER.search(str(error)) and error.__context__ and not _is_op_error(error):
        error = error.__context__
    text = (error.msg if isinstance(error, SyntaxError) else _LISTED_FRAME.split(str(error))[-1]).strip()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def describe(error: BaseException) -> str | None:
    """None for an error that passed through no plug-in, or whose own message says all."""
    if isinstance(error, ReportedError):
        return None
    frames = _frames(error)
    files = _users_files(frames)
    if not (own := list(dict.fromkeys(frame for frame in frames if frame.file in files))):
        return None
    shown = traceback.format_list([traceback.FrameSummary(*frame) for frame in own[-_MOST_FRAMES:]])
    return f"{_headline(frames, own)} Its own frames, the most recent last:\n{''.join(shown)}{_message(error)}"


def add_note(error: BaseException) -> None:
    """For Python's own traceback, which ends with an exception's notes. Calls that nest add it once."""
    if (text := describe(error)) and text not in getattr(error, "__notes__", ()):
        error.add_note(text)


@contextlib.contextmanager
def noted() -> Iterator[None]:
    """Adds the note to an error that leaves the block. Also a decorator."""
    try:
        yield
    except Exception as error:
        add_note(error)
        raise
