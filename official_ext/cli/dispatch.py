"""Finds the verb, parses its flags, and turns errors into messages and exit statuses."""

import errno
import importlib
import os
import re
import signal
import sys
import textwrap
import traceback
import types
from collections.abc import Sequence
from typing import NoReturn

from absl import flags as absl_flags

import official_ext
from official_ext.common import environment, logs
from official_ext.common.errors import ReportedError, StoppedBySignalError, UserError, suggest

VERBS = {
    "train": "train",
    "list": "list_experiments",
    "config": "config",
    "check": "check",
    "eval": "evaluate",
    "audit": "audit",
    "export": "export",
    "predict": "predict",
    "tune": "tune",
    "report": "report",
    "runs": "list_runs",
    "doctor": "doctor",
    "completion": "completion",
    "install-horovod": "install_horovod",
}
_HELP = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EFBIG}


def _module(verb: str) -> types.ModuleType:
    if verb not in VERBS:
        raise UserError(f"Unknown command '{verb}'. {suggest(verb, VERBS)}")
    return importlib.import_module(f"official_ext.cli.{VERBS[verb]}")


def flags_of(verb: str) -> absl_flags.FlagValues:
    flags = absl_flags.FlagValues()
    _module(verb).define(flags)
    absl_flags.DEFINE_multi_string(
        "import", [], "A module or .py file that registers tasks or other parts. Repeatable.", flags
    )
    absl_flags.DEFINE_bool("verbose", False, "Leave TensorFlow's own messages on standard error.", flags)
    return flags


def _overview() -> str:
    lines = [f"  {verb:<17}{_module(verb).__doc__}" for verb in VERBS]
    return "\n".join(
        [
            "usage: official-ext COMMAND [FLAGS]",
            "",
            *lines,
            "",
            "`official-ext COMMAND --help` lists its flags.",
        ]
    )


def _verb_help(verb: str, module: types.ModuleType, flags: absl_flags.FlagValues) -> str:
    lines = [f"usage: official-ext {verb} {module.USAGE}", "", str(module.__doc__), ""]
    for name in flags:
        # absl adds a line of its own to a repeatable flag's help, and choices before an enum's.
        text = flags[name].help.partition(";\n")[0]
        lines.append(textwrap.fill(text, 100, initial_indent=f"  --{name:<18}", subsequent_indent=" " * 22))
    return "\n".join(lines)


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in _HELP | {"help", "--version"}:
        print(f"official-ext {official_ext.__version__}" if "--version" in arguments else _overview())
        return 0 if arguments else 2
    verb, module, flags = arguments[0], _module(arguments[0]), flags_of(arguments[0])
    if _HELP & set(arguments):
        print(_verb_help(verb, module, flags))
        return 0
    try:
        positional = flags(list(arguments))[1:]
    except absl_flags.UnrecognizedFlagError as error:
        raise UserError(f"Unknown flag --{error.flagname}. {suggest(error.flagname, flags)}") from None
    except absl_flags.Error as error:
        raise UserError(f"{error}. See `official-ext {verb} --help`.") from None
    return int(module.run(flags, positional))


def main(arguments: Sequence[str]) -> int:
    """Runs a command in this process, and returns its exit status."""
    try:
        return _dispatch(arguments)
    except StoppedBySignalError as error:
        logs.log.info("%s", error)
        return error.exit_status
    except ReportedError as error:
        logs.log.error("%s", error)
        return error.exit_status
    except KeyboardInterrupt:
        logs.log.error("Interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            logs.log.error("%s. Nothing earlier is lost: free space or fix the permissions, and run it again.", error)
        else:
            logs.log.error("%s", traceback.format_exc().rstrip())
        return 1


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """The entry point of a process: it also takes over standard error and SIGTERM."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if "_ARGCOMPLETE" in os.environ:
        _module("completion").answer({verb: _module(verb).__doc__ for verb in VERBS}, flags_of)
    # The flags are parsed later, so these are the spellings that absl takes for true.
    if not any(re.fullmatch(r"--?verbose(=(true|t|1))?", each, re.IGNORECASE) for each in arguments):
        logs.divert_noise()
    else:
        os.environ[logs.VERBOSE] = "1"
    environment.exit_on_sigterm()
    environment.collect_garbage_rarely()
    sys.exit(main(arguments))
