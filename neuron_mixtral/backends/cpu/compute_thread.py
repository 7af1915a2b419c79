"""The one thread from which all parallel CPU work starts, loading included.

OpenMP keeps a team for each thread that starts any. Once they outnumber the cores it sleeps between
kernels instead of spinning, which costs a third of the decoding speed. This is no executor, since
those refuse work as soon as the main thread returns.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from typing import TypeVar

import numba
import torch

T = TypeVar("T")


def on_compute_thread(work: Callable[[], T]) -> T:
    result: Future[T] = Future()
    _inbox(os.getpid()).put((work, result))
    return result.result()


@cache
def _inbox(process: int) -> SimpleQueue:
    """By process, since a fork takes no threads along."""
    inbox: SimpleQueue = SimpleQueue()

    def serve(work: Callable[[], T], result: Future[T]) -> None:
        try:
            numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
            result.set_result(work())
        except BaseException as fault:
            result.set_exception(fault)

    def serve_for_ever() -> None:
        while True:
            serve(*inbox.get())

    threading.Thread(target=serve_for_ever, name="compute", daemon=True).start()
    return inbox
