"""What the trainer needs of a strategy: `Cluster` for a single process, and `Peers` for several."""

import contextlib
import faulthandler
import socket
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from official_ext import replica
from official_ext.common import environment, logs
from official_ext.data.workers import pool
from official_ext.distribute import cluster_env, hub

T = TypeVar("T")
DatasetFunction = Callable[[tf.distribute.InputContext], tf.data.Dataset]


def prefetched(dataset_function: DatasetFunction, context: tf.distribute.InputContext, device: str | None) -> Any:
    """The batches of one replica outside any strategy, copied to its `device` while the step before runs."""
    if device is None:
        return dataset_function(context)
    return tf.distribute.OneDeviceStrategy(device).distribute_datasets_from_function(
        lambda _: dataset_function(context)
    )


def own_gpu() -> str | None:
    return "/gpu:0" if tf.config.get_visible_devices("GPU") else None


class Cluster:
    """The processes and devices of a run. Every process must make the same calls in the same order.

    Attributes:
        description: What the run is on, for the user.
        rank: This process's number, out of `size`. Rank 0 is the chief, which alone writes files.
        is_asynchronous: Whether steps run elsewhere, through `schedule`, while this process feeds and scores them.
        checkpoint_device: The device that reads and writes checkpoints, where the variables' own cannot.
    """

    rank = 0
    size = 1
    is_asynchronous = False
    checkpoint_device: str | None = None

    def __init__(self, strategy: tf.distribute.Strategy, collectives: replica.Collectives, description: str) -> None:
        self.strategy = strategy
        self.collectives = collectives
        self.description = description

    @property
    def is_chief(self) -> bool:
        return self.rank == 0

    @property
    def replicas(self) -> int:
        """The number of replicas that share each batch."""
        return int(self.strategy.num_replicas_in_sync)

    @contextlib.contextmanager
    def working(self, stall_timeout_s: float) -> Iterator[None]:
        """A run happens in this block. An error, a death or a stall in any process ends it in all of them."""
        yield

    def watch(self, batches: Callable[[], int]) -> None:
        """From now on the job must make progress. Another thread calls `batches` for the number taken so far."""

    def alone(self) -> "Cluster":
        """This process by itself, for work that is not shared out."""
        return self

    def schedule(self, step: Callable[[Any], None], batches: Iterable[Any]) -> None:
        """Runs `step` on each batch, in any order, and waits for them all."""
        for batch in batches:
            step(batch)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Variables are made in this block."""
        with self.strategy.scope():
            yield

    def distribute(self, dataset_function: DatasetFunction) -> Any:
        """A dataset that gives each of this process's replicas its share, prefetched to its device."""
        if self.strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
            return prefetched(dataset_function, tf.distribute.InputContext(), own_gpu())
        return self.strategy.distribute_datasets_from_function(dataset_function)

    def own_cores(self) -> int:
        """This process's fair share of its machine's cores, whether or not a launcher has bound it to some."""
        host, own = socket.gethostname(), environment.usable_core_numbers()
        machine = [cores for name, cores in self.gather((host, own)) if name == host]
        return pool.fair_share(own, machine, pool.cpu_quota())

    def prepare_optimizer(self, optimizer: Any) -> None:
        """Makes a new optimizer combine the replicas' gradients, where the strategy does not."""

    def synchronise(self, variables: Sequence[tf.Variable]) -> None:
        """Gives every replica the values that the chief would save."""
        for variable in variables:
            if self.replicas > 1 and variable.synchronization == tf.VariableSynchronization.ON_READ:
                variable.assign(variable.read_value())

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank, on every process. It must pickle."""
        return [value]

    def from_chief(self, action: Callable[[], T]) -> T:
        """Runs `action` on the chief alone, and gives its result to every process."""
        return self.gather(action() if self.is_chief else None)[0]  # type: ignore[return-value]


class Peers(Cluster):
    """A cluster whose processes talk through a `Hub`, which also watches them for faults."""

    chief_host = "127.0.0.1"
    _hub: hub.Hub

    def share(self, endpoint: hub.Endpoint | None) -> hub.Endpoint:
        """The chief's argument on every rank, through the engine."""
        assert endpoint is not None
        return endpoint

    @contextlib.contextmanager
    def working(self, stall_timeout_s: float) -> Iterator[None]:
        if self.rank and logs.console() is not sys.stderr:
            faulthandler.enable(logs.console())  # This rank has no train.log, where a crash would show.
        self._hub = hub.Hub.join(self.rank, self.size, self.chief_host, self.share, stall_timeout_s)
        with self._hub.watching(names_ranks=cluster_env.local_rank() is None):
            yield

    def watch(self, batches: Callable[[], int]) -> None:
        self._hub.batches = batches

    def gather(self, value: T) -> list[T]:
        return self._hub.gather(value)

    def alone(self) -> Cluster:
        return Cluster(tf.distribute.get_strategy(), replica.Collectives(), self.description)


def warn_of_open_ports(strategy: str) -> None:
    logs.log.warning(
        "Under %s, TensorFlow's gRPC servers listen on every network interface, with no authentication: whoever"
        " reaches their ports can run code as you. Use a trusted network or a firewall.",
        strategy,
    )
