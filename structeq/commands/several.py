"""Comparing several productions with one reference, each in a worker process of its own."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from structeq.commands.jobs import warm_up
from structeq.errors import StructeqError
from structeq.report import Report

USUAL_TIMEOUT = 600.0
"""Seconds for each, so that one that hangs does not hold up the rest."""


def compare_each(
    productions: Sequence[str], compare: Callable[[str], Report], jobs: int
) -> Iterator[tuple[str, Report | StructeqError]]:
    """In the order given, with `jobs` of them at a time."""

    def outcome_of(production: str) -> Report | StructeqError:
        try:
            return compare(production)
        except StructeqError as error:
            return error

    warm_up()
    torch.set_num_threads(max(min(torch.get_num_threads(), (os.cpu_count() or 1) // jobs), 1))
    pool = ThreadPoolExecutor(jobs)
    try:
        yield from zip(productions, pool.map(outcome_of, productions))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
