"""Every flag that the manual or a usage line names is parsed, and reaches its verb's function."""

import inspect
import re
from pathlib import Path

import pytest
from absl import flags as absl_flags

import official_ext
from official_ext.api import experiments
from official_ext.cli import dispatch
from official_ext.cli.verbs import VERBS
from official_ext.distribute import install_horovod

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FLAG = re.compile(r"(?<![\w-])--([a-z][a-z_]*)(?![\w-])")
COMMAND = re.compile(rf"(?:official-ext +({'|'.join(VERBS)})\b|python train\.py)([^`#|\n]*)")
# These shape the command's own output.
NOT_PASSED_ON = {"json", "verbose"}
FUNCTIONS = {"eval": "evaluate", "runs": "list_runs"}


def spellings(verb):
    flags = VERBS[verb].flags()
    return {"help", *flags, *(f"no{name}" for name in flags if flags[name].boolean)}


@pytest.mark.parametrize("verb", VERBS)
def test_a_usage_line_and_the_manuals_commands_use_the_verbs_own_flags(verb):
    texts = [VERBS[verb].usage]
    for page in PAGES:
        commands = COMMAND.findall(page.read_text().replace("\\\n", " "))
        texts += [rest for name, rest in commands if (name or "train") == verb]
    assert set(FLAG.findall(" ".join(texts))) - spellings(verb) == set()


def test_a_flag_that_the_manual_names_alone_belongs_to_some_verb():
    pages = [page for page in PAGES if page.name != "benchmarks.md"]  # Its scripts have flags of their own.
    named = {name for page in pages for name in re.findall(f"`{FLAG.pattern}", page.read_text())}
    assert "tile_size" in named and named - {"version"}.union(*map(spellings, VERBS)) == set()


def unusual_value(flag):
    """How to spell a value that is not the default, and what the function should get."""
    if flag.boolean:
        return str(not flag.default), not flag.default
    if isinstance(flag.parser, absl_flags.IntegerParser):
        return "7", 7
    if isinstance(flag.parser, absl_flags.FloatParser):
        return "0.625", 0.625
    return flag.name, [flag.name] if isinstance(flag, absl_flags.MultiFlag) else flag.name


class CalledError(BaseException):
    pass


def recorder(function):
    signature = inspect.signature(function)

    def record(*arguments, **keywords):
        named = signature.bind_partial(*arguments, **keywords).arguments
        raise CalledError({**keywords, **named})

    return record


@pytest.mark.parametrize("verb", [verb for verb in VERBS if verb != "completion"])
def test_each_flag_reaches_the_function(verb, monkeypatch):
    functions = {
        "config": [(experiments, "load_config")],
        "list": [(official_ext, "list_experiments"), (official_ext, "list_recipes")],
        "install-horovod": [(install_horovod, "install")],
    }
    for home, name in functions.get(verb, [(official_ext, FUNCTIONS.get(verb, verb))]):
        monkeypatch.setattr(home, name, recorder(getattr(home, name)))
    required = re.match(r"[A-Z_a-z. ]*", VERBS[verb].usage)[0].split()
    required += ["--output=somewhere"] if verb in ("predict", "audit") else []
    flags = VERBS[verb].flags()
    for name in set(flags) - NOT_PASSED_ON - ({"import"} if verb in ("install-horovod", "doctor", "runs") else set()):
        text, value = unusual_value(flags[name])
        with pytest.raises(CalledError) as called:
            dispatch.main([verb, *required, f"--{name}={text}"])
        assert called.value.args[0]["imports" if name == "import" else name] == value, name
