"""What the strategies of several processes share."""

import contextlib
import faulthandler
import sys
from collections.abc import Callable, Iterator

import tensorflow as tf

from official_ext import replica
from official_ext.common import logs
from official_ext.distribute import cluster_env, hub
from official_ext.distribute.cluster import Cluster, T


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
