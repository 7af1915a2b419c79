"""The engine on a thread of its own, shared by any number of callers."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from queue import SimpleQueue

from neuron_mixtral.core.forks import ADVICE
from neuron_mixtral.engine.loop import Engine
from neuron_mixtral.engine.request import Event, Request, ends_request
from neuron_mixtral.errors import BackendError, NeuronMixtralError

log = logging.getLogger(__name__)

Listener = Callable[[Request, Event], None]  # called on the engine's thread, so it must not block


class Worker:
    """Every submitted request ends exactly once, unless its caller cancels it."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.failure: NeuronMixtralError | None = None  # once set, no more work is taken
        # Gets a step's seconds, on the engine's thread, once its events have been delivered.
        self.on_step: Callable[[float], None] = lambda _: None
        self._step_began: float | None = None
        self._lock = threading.RLock()  # a stream's finaliser can run while its thread holds it
        self._listeners: dict[Request, Listener] = {}
        # Lists, so that requests submitted together reach the scheduler together.
        self._inbox: SimpleQueue[tuple[Callable[[Request], None], Sequence[Request]]]
        self._inbox = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()
        _workers.add(self)

    @property
    def unfinished(self) -> int:
        return len(self._listeners)

    @property
    def stopped(self) -> bool:
        return not self._thread.is_alive()

    @property
    def step_seconds(self) -> float:
        """How long the current step has taken so far."""
        began = self._step_began
        return 0.0 if began is None else time.monotonic() - began

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        with self._lock:
            if self.failure:
                raise BackendError(str(self.failure)) from self.failure
            self._listeners.update(dict.fromkeys(requests, listener))
            self._inbox.put((self.engine.add, requests))

    def cancel(self, requests: Iterable[Request]) -> None:
        with self._lock:
            if live := [request for request in requests if self._listeners.pop(request, None)]:
                self._inbox.put((self.engine.cancel, live))

    def abort(self, failure: NeuronMixtralError) -> None:
        """End every request with an error, from any thread, even while a step hangs."""
        with self._lock:
            self.failure = self.failure or failure
            listeners, self._listeners = self._listeners, {}
            self._inbox.put((self.engine.cancel, []))  # wakes the thread
            for request, listener in listeners.items():
                try:
                    listener(request, failure)
                except BaseException:  # the other callers are still waiting
                    log.exception("A caller could not be told that its request has ended")

    def close(self, timeout: float = 60) -> None:
        """Stop, and release the model once the current step has ended."""
        had_failed = self.failure is not None  # then the step may never end
        self.abort(BackendError("the model has been closed"))
        if threading.current_thread() is not self._thread:
            self._thread.join(min(timeout, 2) if had_failed else timeout)

    def _run(self) -> None:
        engine = self.engine
        try:
            while True:
                while not self.failure and not (engine.busy and self._inbox.empty()):
                    action, requests = self._inbox.get()
                    for request in requests:
                        action(request)
                if self.failure:
                    return
                self._step_began = time.monotonic()
                events = engine.step()
                seconds, self._step_began = self.step_seconds, None
                self._deliver(events)
                self.on_step(seconds)
        except BaseException as fault:  # SystemExit too, which would end the thread in silence
            # The cache is in an unknown state, so no later answer could be trusted.
            if not isinstance(fault, NeuronMixtralError):
                log.exception("The engine failed")
            why = str(fault) if isinstance(fault, Exception) and str(fault) else repr(fault)
            failure = BackendError(f"the engine failed, and the model must be loaded again: {why}")
            failure.__cause__ = fault
            self.abort(failure)
        finally:
            self._step_began = None
            engine.runner.close()

    def _deliver(self, events: list[tuple[Request, Event]]) -> None:
        with self._lock:
            for request, event in events:
                if listener := self._listeners.get(request):
                    listener(request, event)  # first, so that a fault or fork here cannot lose it
                    if ends_request(event):
                        self._listeners.pop(request, None)

    def _end_in_forked_child(self) -> None:
        """The engine's thread stayed in the parent, so nothing here would ever be answered."""
        self._lock = threading.RLock()  # that thread may have held it
        self.abort(BackendError(f"a model cannot be used after a fork. {ADVICE}"))


_workers: weakref.WeakSet[Worker] = weakref.WeakSet()


def _after_fork() -> None:
    for worker in list(_workers):
        worker._end_in_forked_child()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)
