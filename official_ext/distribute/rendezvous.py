"""Where Horovod's Gloo ranks find each other when `horovodrun` did not start them. It does not load TensorFlow."""

import contextlib
import importlib
import os
import re
import socket
import threading
import time
import types
from collections.abc import Iterator
from typing import Any

from official_ext.common.errors import ReportedError, UserError
from official_ext.distribute import cluster_env, install_horovod

_SLURM_PORTS = range(20000, 30000)


def import_horovod(module: str) -> types.ModuleType:
    try:
        return importlib.import_module(f"horovod.{module}")
    except Exception as error:  # A build for another TensorFlow raises classes of its own.
        state = "is not installed" if isinstance(error, ModuleNotFoundError) else f"does not load ({error})"
        raise UserError(f"--strategy=horovod: Horovod {state}. Install it with: {install_horovod.COMMAND}") from None


def _slots(hosts: list[tuple[str, int]]) -> list[Any]:
    module = import_horovod("runner.common.util.hosts")
    return list(module.get_host_assignments([module.HostInfo(*host) for host in hosts], sum(n for _, n in hosts)))


def _serve(address: tuple[str, int], slots: list[Any]) -> Any:
    # Horovod's own RendezvousServer always listens on every interface.
    module = import_horovod("runner.http.http_server")
    server = module.RendezvousHTTPServer(address, module.RendezvousHandler, False)
    server.daemon_threads = True
    server.init(slots)
    threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
    return server


def _environment(slot: Any, host: str, port: int, interface: str) -> dict[str, str]:
    module = import_horovod("runner.gloo_run")
    return {**module.create_run_env_vars(host, [interface], str(port)), **module.create_slot_env_vars(slot)}


def _loopback_interface() -> str:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), "lo")


@contextlib.contextmanager
def on_loopback(count: int) -> Iterator[list[dict[str, str]]]:
    """Serves `count` ranks of this machine, and yields the environment of each."""
    slots = _slots([("localhost", count)])
    server = _serve(("127.0.0.1", 0), slots)
    try:
        yield [_environment(slot, "127.0.0.1", server.server_address[1], _loopback_interface()) for slot in slots]
    finally:
        server.shutdown()
        server.server_close()


def first_slurm_host(nodes: str) -> str:
    """`gpu[07-09,12],big3` starts with `gpu07`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def slurm_tasks_per_node(text: str) -> list[int]:
    """`4(x2),1` is 4, 4, 1."""
    return [int(tasks) for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(nodes or 1))]


def _wait_for(host: str, port: int, timeout_s: float) -> None:
    """Gloo aborts the process if the rendezvous is not up within a second or two."""
    deadline = time.monotonic() + timeout_s
    while not cluster_env.is_listening(host, port):
        if time.monotonic() > deadline:
            raise ReportedError(f"Task 0 did not answer at {host}:{port} in {timeout_s:g} s. See its output.")
        time.sleep(0.25)


def join_slurm_step(timeout_s: float) -> None:
    """Sets Gloo's variables from `srun`'s. Task 0 serves the rendezvous, on a port that follows from the job's id."""
    given = os.environ
    try:
        counts = slurm_tasks_per_node(given["SLURM_STEP_TASKS_PER_NODE"])
        slots = _slots([(f"node{place}", count) for place, count in enumerate(counts)])
        slot = slots[int(given["SLURM_PROCID"])]
        is_in_blocks = slot.local_rank == int(given["SLURM_LOCALID"])
        step = int(given["SLURM_JOB_ID"]) * 16 + int(given.get("SLURM_STEP_ID", 0))
        port = int(given.get("HOROVOD_GLOO_RENDEZVOUS_PORT", _SLURM_PORTS[step % len(_SLURM_PORTS)]))
        host = first_slurm_host(given["SLURM_STEP_NODELIST"]) if len(counts) > 1 else "127.0.0.1"
    except (KeyError, ValueError, IndexError) as error:
        raise UserError(f"Slurm's variables cannot be read ({error!r}). Start the tasks with srun.") from None
    if not is_in_blocks:
        raise UserError("Horovod needs each node's tasks to be numbered in a row. Use srun --distribution=block.")
    interface = given.get("HOROVOD_GLOO_IFACE") if len(counts) > 1 else _loopback_interface()
    if not interface:
        raise UserError("Set HOROVOD_GLOO_IFACE to the network interface that joins the nodes, such as eth0.")
    if slot.rank == 0:
        try:
            _serve(("" if len(counts) > 1 else host, port), slots)
        except OSError as error:
            raise UserError(f"Port {port}: {error.strerror}. Set HOROVOD_GLOO_RENDEZVOUS_PORT to a free one.") from None
    _wait_for(host, port, timeout_s)
    given.update(_environment(slot, host, port, interface))
