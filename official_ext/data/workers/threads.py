"""Decoding on every core."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

from official_ext.common import environment


def in_order(work: Callable[[Any], Any], items: Iterable[Any], items_per_job: int = 4) -> Iterator[Any]:
    """`map` on every core, in order, reading only a little ahead so that memory stays flat."""

    def work_on_all(chunk: list[Any]) -> list[Any]:
        return [work(item) for item in chunk]

    workers, items = environment.usable_cores(), iter(items)
    pending: collections.deque[futures.Future[list[Any]]] = collections.deque()
    with futures.ThreadPoolExecutor(workers) as pool:
        while chunk := list(itertools.islice(items, items_per_job)):
            pending.append(pool.submit(work_on_all, chunk))
            if len(pending) > workers + 1:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
