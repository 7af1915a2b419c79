"""Replicas as one engine: requests are routed to them, and moved or ended when one fails."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import cast

from neuron_mixtral.engine.prompts import Prompts
from neuron_mixtral.engine.request import Request, ends_request
from neuron_mixtral.engine.worker import Listener
from neuron_mixtral.errors import BackendError, NeuronMixtralError
from neuron_mixtral.serving.engines import OnStep, Status
from neuron_mixtral.serving.replicas import messages, routing
from neuron_mixtral.serving.replicas.process import Receiver
from neuron_mixtral.serving.replicas.replica import Link, Replica
from neuron_mixtral.serving.replicas.tickets import Ticket

log = logging.getLogger(__name__)

_MOST_MOVES = 2  # in case it is the request that kills them
_STALL_SECONDS = (
    5  # a replica that has been in one step for so long gets no requests, if others can
)
_LEAST_SILENCE = 2  # seconds, whatever the step timeout: a replica reports only so often
_LOAD_PATIENCE = 10  # a restart may take so many times as long as the first start
_STOP_SECONDS = 2


class Pool:
    """An `Engines`, once `is_warm` and given its `prompts`."""

    prompts: Prompts

    def __init__(
        self,
        count: int,
        launch: Callable[[int, Receiver], Link],
        step_timeout: float,
        on_step: OnStep,
    ) -> None:
        self.ready: messages.Ready | None = None  # the same from each of them
        self.slots = 0
        self._launch, self._on_step = launch, on_step
        self._patience = max(step_timeout, _LEAST_SILENCE)
        self._replicas = [Replica(index) for index in range(count)]
        self._lock = threading.RLock()
        self._aborted: NeuronMixtralError | None = None
        self._now = 0.0  # advanced by `watch`, so a pause of the server's own hangs no replica

    @property
    def failure(self) -> NeuronMixtralError | None:
        if self._aborted or any(each.is_well for each in self._replicas):
            return self._aborted
        return BackendError("every replica has failed, and is being restarted")

    def is_warm(self) -> bool:
        """Raises the error of a replica that could not load in the first place."""
        with self._lock:
            for each in self._replicas:
                if each.failure and each.load_seconds is None:
                    raise type(each.failure)(f"replica {each.index} cannot load: {each.failure}")
            return all(each.is_well for each in self._replicas)

    def submit(self, requests: Sequence[Request], listener: Listener) -> None:
        with self._lock:
            if failure := self.failure:
                raise BackendError(str(failure))
            self._route((ticket, listener) for ticket in cast(Sequence[Ticket], requests))

    def cancel(self, requests: Iterable[Request]) -> None:
        numbers = [ticket.number for ticket in cast(Iterable[Ticket], requests)]
        with self._lock:
            for each in self._replicas:
                if held := [number for number in numbers if each.tickets.pop(number, None)]:
                    each.link.send(messages.Cancel(held))

    def abort(self, failure: NeuronMixtralError) -> None:
        with self._lock:
            self._aborted = self._aborted or failure
            for each in self._replicas:
                held, each.tickets = each.tickets, {}
                for ticket, listener in held.values():
                    listener(ticket, failure)

    def watch(self, seconds: float) -> None:
        with self._lock:
            self._now += seconds
            for each in self._replicas:
                if not each.lives or (each.failure and self._may_restart(each)):
                    self._start(each)
                elif not each.failure and self._now - each.heard_at > (most := self._silence(each)):
                    self._fail(each, BackendError(f"it has hung for over {most:.3g} s"))

    def statuses(self) -> list[Status]:
        with self._lock:
            return [each.status() for each in self._replicas]

    def close(self) -> bool:
        self.abort(BackendError("the server has stopped"))
        started = [each for each in self._replicas if hasattr(each, "link")]
        for each in started:
            each.link.send(messages.Stop())
        _wait_for([each.link for each in started if each.is_well])
        for each in started:
            each.link.kill()
        _wait_for([each.link for each in started])
        return True

    def _may_restart(self, replica: Replica) -> bool:
        is_due = replica.load_seconds is not None and self._now >= replica.restart_at
        return is_due and not self._aborted and replica.link.is_gone

    def _silence(self, replica: Replica) -> float:
        """How long it may say nothing."""
        if replica.load_seconds is None:  # it may be downloading, or compiling
            return float("inf")
        return self._patience + (0 if replica.is_well else _LOAD_PATIENCE * replica.load_seconds)

    def _start(self, replica: Replica) -> None:
        replica.begin(self._now)
        receive = partial(self._receive, replica, replica.lives)
        try:
            replica.link = self._launch(replica.index, receive)
        except OSError as fault:
            replica.go_down(BackendError(f"its process did not start: {fault}"), self._now)
            log.error("Replica %d is down: %s", replica.index, replica.failure)

    def _route(self, held: Iterable[tuple[Ticket, Listener]]) -> None:
        assert self.ready
        well = [each for each in self._replicas if each.is_well]
        lively = [r for r in well if r.busy_seconds + self._now - r.heard_at < _STALL_SECONDS]
        orders: dict[Replica, dict[int, messages.Order]] = defaultdict(dict)
        for ticket, listener in held:
            chosen = routing.choose(lively or well, ticket.page_names, self.ready.slots)
            chosen.tickets[ticket.number] = ticket, listener
            orders[chosen][ticket.number] = ticket.order
        for chosen, together in orders.items():
            chosen.link.send(messages.Submit(together))

    def _receive(self, replica: Replica, life: int, message: messages.FromReplica) -> None:
        with self._lock:
            if life != replica.lives or replica.failure or self._aborted:
                return
            match message:
                case messages.Report():
                    self._deliver(replica, message)
                case messages.Started(cached_tokens):
                    for number in cached_tokens.keys() & replica.tickets.keys():
                        ticket, _ = replica.tickets[number]
                        ticket.started_at = time.monotonic()
                        ticket.sequence.num_cached = cached_tokens[number]
                case messages.Ready():
                    self.ready, self.slots = message, message.slots * len(self._replicas)
                    replica.come_up(message, self._now)
                    log.info("Replica %d is warm, in process %d", replica.index, replica.link.pid)
                case messages.Ended(failure):
                    self._fail(replica, failure)
            replica.heard_at = self._now

    def _deliver(self, replica: Replica, report: messages.Report) -> None:
        replica.stats, replica.busy_seconds = report.stats, report.busy_seconds
        if report.step_seconds is not None:
            self._on_step(report.step_seconds)
        for number, event in report.events:
            if held := replica.tickets.get(number):
                ticket, listener = held
                if ends_request(event):
                    del replica.tickets[number]
                listener(ticket, event)

    def _fail(self, replica: Replica, failure: NeuronMixtralError) -> None:
        replica.link.kill()
        orphans, moved = replica.go_down(failure, self._now), []
        error = BackendError(f"replica {replica.index} failed: {failure}")
        for ticket, listener in orphans:
            if ticket.started_at is None and ticket.moves < _MOST_MOVES and not self.failure:
                ticket.moves += 1
                moved.append((ticket, listener))
            else:
                listener(ticket, error)
        if moved:
            self._route(moved)
        if replica.load_seconds is not None:
            log.error(
                "Replica %d is down: %s. Requests ended: %d, moved: %d. It restarts in %.0f s",
                *(replica.index, failure, len(orphans) - len(moved), len(moved)),
                replica.restart_at - self._now,
            )


def _wait_for(links: list[Link]) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    while not all(link.is_gone for link in links) and time.monotonic() < deadline:
        time.sleep(0.02)
