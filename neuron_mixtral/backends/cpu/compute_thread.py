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

from neuron_mixtral.core import forks

T = TypeVar("T")


def on_compute_thread(work: Callable[[], T]) -> T:
    result: Future[T] = Future()
    _start_numba(os.getpid())
    _inbox(os.getpid()).put((work, result))
    return result.result()


@cache
def _inbox(process: int) -> SimpleQueue:
    """By process, since a fork takes no threads along."""
    inbox: SimpleQueue = SimpleQueue()

    def serve(work: Callable[[], T], result: Future[T]) -> None:
        try:
            # Each thread has its own count. This one takes that of OMP_NUM_THREADS, or of the
            # latest `torch.set_num_threads` on any thread.
            torch.init_num_threads()
            numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
            result.set_result(work())
        except BaseException as fault:
            result.set_exception(fault)

    def serve_for_ever() -> None:
        while True:
            serve(*inbox.get())

    threading.Thread(target=serve_for_ever, name="compute", daemon=True).start()
    return inbox


@cache
def _start_numba(process: int) -> None:
    """Numba starts by raising its thread's OpenMP count to every core, so it gets a spare one."""
    spare = threading.Thread(target=numba.get_num_threads)
    spare.start()
    spare.join()
    if numba.threading_layer() == "omp":  # which would kill a forked child; the others can fork
        forks.claim("torch")
