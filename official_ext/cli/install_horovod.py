"""Build Horovod for this TensorFlow, and install it."""

from collections.abc import Sequence

from absl import flags as absl_flags

from official_ext.cli import shared
from official_ext.common.logs import log
from official_ext.distribute import install_horovod

USAGE = "[--force]"


def define(flags: shared.Flags) -> None:
    absl_flags.DEFINE_bool("force", False, "Build it again, even if it is installed.", flags)


def run(flags: shared.Flags, arguments: Sequence[str]) -> int:
    shared.expect(arguments)
    if flags["import"].value:
        log.warning("--import has no effect on install-horovod.")
    install_horovod.install(force=flags.force)
    return 0
