"""Print the script that completes this command in a shell."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import argcomplete
from absl import flags as absl_flags

from official_ext.cli import shared
from official_ext.common.arguments import MODES
from official_ext.common.errors import UserError, suggest
from official_ext.common.logs import log

USAGE = "bash|zsh|fish"

_SHELLS = ("bash", "zsh", "fish")
# The registries need TensorFlow, which takes seconds to load. Every shipped experiment has a folder here.
_RECIPES = Path(__file__).parents[1] / "recipes"
_VALUES = {
    "mode": MODES,
    "strategy": ("mirrored", "horovod", "multi_worker_mirrored", "parameter_server"),
    "split": ("train", "validation", "test"),
    "checkpoint": ("best", "last"),
    "format": ("saved_model", "onnx", "tflite"),
}


def define(flags: shared.Flags) -> None:
    """It has no flags of its own."""


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    (shell,) = shared.expect(arguments, "The shell's name")
    if shell not in _SHELLS:
        raise UserError(f"There is no completion for '{shell}'. {suggest(shell, _SHELLS)}")
    if flags["import"].value:
        log.warning("--import has no effect on completion.")
    print(argcomplete.shellcode(["official-ext"], shell=shell))
    return 0


def _experiments(**_: Any) -> list[str]:
    return sorted({path.parent.name for path in _RECIPES.glob("*/*.yaml")})


def _recipes(parsed_args: argparse.Namespace, **_: Any) -> list[str]:
    paths = _RECIPES.glob("*/*.yaml")
    return sorted({path.stem for path in paths if parsed_args.experiment in (None, path.parent.name)})


def _add_flag(parser: argparse.ArgumentParser, flag: "absl_flags.Flag[Any]") -> None:
    text = (flag.help or "").partition(";\n")[0].replace("%", "%%")
    if flag.boolean:
        parser.add_argument(f"--{'no' * bool(flag.default)}{flag.name}", action="store_true", help=text)
        return
    action = parser.add_argument(f"--{flag.name}", choices=_VALUES.get(flag.name), help=text)
    if completer := {"experiment": _experiments, "recipe": _recipes}.get(flag.name):
        vars(action)["completer"] = completer


def answer(verbs: dict[str, str], flags_of: Callable[[str], shared.Flags]) -> None:
    """Answers a shell that asks for completions, and ends the process. `verbs` gives each one's summary."""
    parser = argparse.ArgumentParser("official-ext")
    commands = parser.add_subparsers()
    for verb, summary in verbs.items():
        own, flags = commands.add_parser(verb, help=summary), flags_of(verb)
        own.add_argument("arguments", nargs="*", choices=_SHELLS if verb == "completion" else None)
        for name in flags:
            _add_flag(own, flags[name])
    argcomplete.autocomplete(parser, always_complete_options=False)
