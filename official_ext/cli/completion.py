"""Tab completion in a shell, through argcomplete."""

import argparse
from pathlib import Path
from typing import Any

import argcomplete
from absl import flags as absl_flags

from official_ext.common.arguments import MODES

SHELLS = ("bash", "zsh", "fish")
# The registries need TensorFlow, which takes seconds to load. Every shipped experiment has a folder here.
_RECIPES = Path(__file__).parents[1] / "recipes"
_VALUES = {
    "mode": MODES,
    "strategy": ("mirrored", "horovod", "multi_worker_mirrored", "parameter_server"),
    "split": ("train", "validation", "test"),
    "checkpoint": ("best", "last"),
    "format": ("saved_model", "onnx", "tflite"),
}


def script(shell: str) -> str:
    return str(argcomplete.shellcode(["official-ext"], shell=shell))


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


def answer(verbs: dict[str, tuple[str, absl_flags.FlagValues]]) -> None:
    """Answers a shell that asks for completions, and ends the process. `verbs` gives each one's summary and flags."""
    parser = argparse.ArgumentParser("official-ext")
    commands = parser.add_subparsers()
    for verb, (summary, flags) in verbs.items():
        own = commands.add_parser(verb, help=summary)
        own.add_argument("arguments", nargs="*", choices=SHELLS if verb == "completion" else None)
        for name in flags:
            _add_flag(own, flags[name])
    argcomplete.autocomplete(parser, always_complete_options=False)
