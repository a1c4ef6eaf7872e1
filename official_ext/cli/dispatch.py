"""Finds the verb, parses its flags, and turns errors into messages and exit statuses."""

import errno
import os
import re
import signal
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from absl import flags as absl_flags

import official_ext
from official_ext.cli import completion
from official_ext.cli.verbs import VERBS
from official_ext.common import environment, files, logs
from official_ext.common.errors import ReportedError, StoppedBySignalError, UserError, suggest

_HELP = {"-h", "-help", "--help", "--helpshort", "--helpfull"}
_DISK_ERRORS = {*files.NO_SPACE, errno.EROFS, errno.EACCES}


def _overview() -> str:
    lines = [f"  {name:<17}{verb.summary}" for name, verb in VERBS.items()]
    hint = "`official-ext COMMAND --help` lists its flags."
    return "\n".join(["usage: official-ext COMMAND [FLAGS]", "", *lines, "", hint])


def _verb_help(verb: str, flags: absl_flags.FlagValues) -> str:
    lines = [f"usage: official-ext {verb} {VERBS[verb].usage}", "", VERBS[verb].summary, ""]
    for name in flags:
        # absl adds a line of its own to a repeatable flag's help, and choices before an enum's.
        text = flags[name].help.partition(";\n")[0]
        lines.append(textwrap.fill(text, 100, initial_indent=f"  --{name:<18}", subsequent_indent=" " * 22))
    return "\n".join(lines)


def _dispatch(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in _HELP | {"help", "--version"}:
        print(f"official-ext {official_ext.__version__}" if "--version" in arguments else _overview())
        return 0 if arguments else 2
    if (verb := arguments[0]) not in VERBS:
        raise UserError(f"Unknown command '{verb}'. {suggest(verb, VERBS)}")
    flags = VERBS[verb].flags()
    if _HELP & set(arguments):
        print(_verb_help(verb, flags))
        return 0
    try:
        positional = flags(list(arguments))[1:]
    except absl_flags.UnrecognizedFlagError as error:
        raise UserError(f"Unknown flag --{error.flagname}. {suggest(error.flagname, flags)}") from None
    except absl_flags.Error as error:
        raise UserError(f"{error}. See `official-ext {verb} --help`.") from None
    return VERBS[verb].run(flags, positional) or 0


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
            logs.log.error("%s", logs.error_text(error))
        return 1


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """The entry point of a process: it also takes over standard error and SIGTERM."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if "_ARGCOMPLETE" in os.environ:
        completion.answer({name: (verb.summary, verb.flags()) for name, verb in VERBS.items()})
    # The flags are parsed later, so these are the spellings that absl takes for true.
    if not any(re.fullmatch(r"--?verbose(=(true|t|1))?", each, re.IGNORECASE) for each in arguments):
        logs.divert_noise()
    else:
        os.environ[logs.VERBOSE] = "1"
    environment.exit_on_sigterm()
    environment.collect_garbage_rarely()
    sys.exit(main(arguments))
