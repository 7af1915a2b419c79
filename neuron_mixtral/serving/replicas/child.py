"""Inside a replica: an engine that takes its requests from a socket, and reports to it."""

import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from multiprocessing.connection import Connection
from typing import NoReturn

from neuron_mixtral.engine.request import Event, Request, ends_request
from neuron_mixtral.engine.session import Session
from neuron_mixtral.errors import BackendError, NeuronMixtralError
from neuron_mixtral.serving.engines import Local, settle, warmed
from neuron_mixtral.serving.replicas import messages
from neuron_mixtral.serving.replicas.messages import Order

log = logging.getLogger(__name__)

_BEAT_SECONDS = 0.2


class Child:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._sending = connection, threading.Lock()
        self._stopping = threading.Event()
        self._slow_lane = ThreadPoolExecutor(4, "orders")
        self._lock = threading.Lock()  # so that a cancellation cannot pass its request
        self._requests: dict[int, Request | None] = {}  # None while it is being made
        self._numbers: dict[Request, int] = {}
        self._events: list[tuple[int, Event]] = []  # of the step that is being delivered

    def run(self) -> bool:
        """Serve until told to stop, or until the engine fails. Says whether it stopped cleanly."""
        load = self._receive()
        assert isinstance(load, messages.Load)
        threading.Thread(target=self._read, name="reader", daemon=True).start()
        try:
            session = warmed(Session(load.source, load.options, skips_bad_adapters=True))
        except NeuronMixtralError as fault:
            self._send(messages.Ended(fault))
            return False
        worker, engine = session.worker, session.worker.engine
        self._local = local = Local(session, load.step_timeout, self._report_step)
        self._stats, engine.on_start = engine.stats, self._report_start
        settle(local.prompts)
        plain = {each.name for each in fields(local.prompts)} - {"tokenizer", "adapters"}
        limits = {name: getattr(local.prompts, name) for name in plain}
        page_size = session.layout.settings.page_size
        self._send(messages.Ready(limits, local.slots, page_size, self._stats()))

        while not self._stopping.wait(_BEAT_SECONDS):
            local.watch(_BEAT_SECONDS)
            if local.failure:
                self._send(messages.Ended(local.failure))
                return False
            self._send(messages.Report([], self._stats(), busy_seconds=worker.step_seconds))
        return local.close()

    def _read(self) -> None:
        try:
            while True:
                self._obey(self._receive())
        except Exception as fault:  # or else it would seem well, and answer nothing
            self._send(messages.Ended(BackendError(f"it cannot read requests: {fault!r}")))

    def _obey(self, message: messages.ToReplica) -> None:
        match message:
            case messages.Submit(orders):
                self._requests.update(dict.fromkeys(orders))
                if slow := {n: order for n, order in orders.items() if order.is_slow}:
                    self._slow_lane.submit(self._submit, slow)
                self._submit({n: order for n, order in orders.items() if n not in slow})
            case messages.Cancel(numbers):
                with self._lock:
                    self._local.cancel(list(filter(None, map(self._forget, numbers))))
            case messages.Stop():
                self._stopping.set()

    def _submit(self, orders: dict[int, Order]) -> None:
        made = {number: self._make(number, order) for number, order in orders.items()}
        with self._lock:
            wanted = {n: request for n, request in made.items() if request and n in self._requests}
            self._requests.update(wanted)
            self._numbers.update({request: number for number, request in wanted.items()})
            try:
                self._local.submit(list(wanted.values()), self._listen)
            except BackendError:
                return  # the server is about to hear of it, and will move these

    def _make(self, number: int, order: Order) -> Request | None:
        if number not in self._requests:
            return None
        try:
            request = self._local.prompts.request(*order.arguments, **order.keywords)
        except Exception as fault:
            if not isinstance(fault, NeuronMixtralError):  # its message may quote the prompt
                fault = BackendError(f"a replica failed on this request: {type(fault).__name__}")
                log.error("%s", fault)
            self._forget(number)
            self._send(messages.Report([(number, fault)], self._stats()))
            return None
        request.sequence.seed = order.seed
        return request

    def _forget(self, number: int) -> Request | None:
        if request := self._requests.pop(number, None):
            self._numbers.pop(request, None)
        return request

    def _listen(self, request: Request, event: Event) -> None:
        # When the engine fails, it is the server that decides which requests end.
        if not self._local.failure and (number := self._numbers.get(request)) is not None:
            self._events.append((number, event))
            if ends_request(event):
                self._forget(number)

    def _report_start(self, requests: list[Request]) -> None:
        found = ((self._numbers.get(each), each.sequence.num_cached or 0) for each in requests)
        self._send(messages.Started({n: cached for n, cached in found if n is not None}))

    def _report_step(self, seconds: float) -> None:
        events, self._events = self._events, []
        self._send(messages.Report(events, self._stats(), seconds))

    def _receive(self) -> messages.ToReplica:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            _follow_the_server()

    def _send(self, message: messages.FromReplica) -> None:
        try:
            with self._sending:
                self._connection.send(message)
        except OSError:
            _follow_the_server()


def _follow_the_server() -> NoReturn:
    """It has gone. A replica leads a process group, so this ends any compiler of its own too."""
    os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
