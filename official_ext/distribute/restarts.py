"""Starts a job again from its checkpoint when it loses a rank. It does not load TensorFlow."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from official_ext.common.errors import UserError
from official_ext.common.logs import log
from official_ext.distribute import launcher
from official_ext.distribute.failures import RankFailedError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Policy:
    """What the config allows.

    Attributes:
        min_workers: None never uses fewer ranks.
        batch_size: The examples that the ranks share in one forward pass.
        gpus: How many a process finds.
    """

    max_restarts: int = 0
    min_workers: int | None = None
    batch_size: int = 1
    gpus: int = 0

    def ranks_within(self, most: int) -> int | None:
        """The most ranks, up to `most`, that are allowed and that divide the batch."""
        allowed = range(most, self.min_workers - 1, -1) if self.min_workers else ()
        return next((count for count in allowed if self.batch_size % count == 0), None)


@dataclasses.dataclass
class Notes:
    """What the chief has told the launcher, with `process_main.tell_launcher`."""

    policy: Policy | None = None
    model_dir: str | None = None
    has_saved: bool = False


@dataclasses.dataclass(frozen=True)
class Restart:
    """The `restart` argument of a restarted job's function. `model_dir` is None if the chief had not chosen one."""

    message: str
    model_dir: str | None
    started: float


class Ranks:
    """The devices of a job's ranks, by their index on this machine."""

    def __init__(self, count: int) -> None:
        self._trusted, self._count = list(range(count)), count
        self._lost_before: set[int] | None = None

    @property
    def devices(self) -> list[int]:
        return self._trusted[: self._count]

    def lose(self, ranks: Sequence[int], policy: Policy, has_saved: bool) -> None:
        """Gives up a device only if restarting with it has not helped: it is lost again, or nothing was saved since."""
        lost = {device for rank, device in enumerate(self.devices) if rank in ranks}
        before, self._lost_before = self._lost_before, lost
        if before is not None and (lost & before or not has_saved):
            dropped = lost & before or lost or {self.devices[-1]}
            if self._keep([device for device in self._trusted if device not in dropped], policy):
                self._lost_before = None

    def fit_gpus(self, policy: Policy) -> bool:
        """Whether GPUs have gone from the machine, and the job can go on with those that are left."""
        return 0 < policy.gpus <= self.devices[-1] and self._keep(list(range(policy.gpus)), policy)

    def _keep(self, devices: list[int], policy: Policy) -> bool:
        if count := policy.ranks_within(min(len(devices), self._count)):
            self._trusted, self._count = devices, count
        return bool(count)


def launch(
    strategy: str,
    workers: int,
    work: Callable[..., T],
    read_policy: Callable[[], Policy],
    listeners: Sequence[Callable[[Any], object]] = (),
    parameter_servers: int = 1,
) -> T:
    """As `launcher.launch`, but a job that raises RankFailedError starts again. No other error is retried.

    Args:
        read_policy: Called only if a rank is lost before the chief has read the config.
    """
    ranks, notes, restarts = Ranks(workers), Notes(), 0
    while True:
        try:
            devices, on_note = ranks.devices, vars(notes).update
            return launcher.launch(strategy, len(devices), work, listeners, parameter_servers, devices, on_note)
        except UserError:
            if not (restarts and notes.policy and ranks.fit_gpus(notes.policy)):
                raise
            cause = f"Only {notes.policy.gpus} GPUs are left."
        except RankFailedError as error:
            notes.policy = notes.policy or read_policy()
            if restarts >= notes.policy.max_restarts:
                if restarts:
                    log.warning("Giving up: runtime.max_restarts is %d.", restarts)
                raise
            restarts, cause = restarts + 1, str(error)
            ranks.lose(error.ranks, notes.policy, notes.has_saved)
        count = len(ranks.devices)
        message = (
            f"{cause}\nRestart {restarts} of {notes.policy.max_restarts}: going on from the last checkpoint"
            f" with {count} worker{'s' * (count > 1)}."
        )
        log.warning("%s", message)
        notes.has_saved = False
        work = functools.partial(work, restart=Restart(message, notes.model_dir, time.monotonic()))
