"""Decodes a whole split on every core: a large one in worker processes, as threads would queue for Python's lock."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any

from official_ext.common import environment
from official_ext.common.logs import log
from official_ext.data import threads
from official_ext.data.source import Item
from official_ext.data.workers import Workers

# For fewer items, a worker takes longer to start than it saves.
ITEMS_FOR_A_WORKER = 2000
_ITEMS_A_CALL = 16


def _work_on(work: Callable[[Item], Any], items: Sequence[Item], start: int) -> list[Any]:
    return [work(item) for item in items[start : start + _ITEMS_A_CALL]]


def _probe(work: Callable[[Item], Any], item: Item) -> bytes:
    return repr(work(item)).encode()


def in_order(work: Callable[[Item], Any], items: Iterable[Item], can_list: bool) -> Generator[Any, None, None]:
    """`map`. Without `can_list`, the items hold their bytes and are taken only as they are needed."""
    listed = list(items) if can_list else []
    count = min(environment.usable_cores(), len(listed) // ITEMS_FOR_A_WORKER)
    if count < 2:
        yield from threads.in_order(work, listed if can_list else items)
        return
    with contextlib.closing(Workers("A file may be crashing its decoder, or memory may be short.")) as workers:
        fall_back = functools.partial(log.debug, "The split is checked on threads: %s")
        probe = functools.partial(_probe, work, listed[0])
        call = workers.function(functools.partial(_work_on, work, listed), count, fall_back, probe)
        calls = threads.in_order(call, range(0, len(listed), _ITEMS_A_CALL), items_per_job=1)
        yield from itertools.chain.from_iterable(calls)
