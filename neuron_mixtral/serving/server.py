"""The server's life: listen, load, warm up, watch the engine, and drain."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, redirect_stderr, suppress
from typing import TYPE_CHECKING, Any

import uvicorn

from neuron_mixtral.errors import BackendError, RequestError, SettingsError
from neuron_mixtral.serving.app import create_app
from neuron_mixtral.serving.background_output import never_blocking
from neuron_mixtral.serving.exchange import request_log
from neuron_mixtral.serving.service import Model, Service
from neuron_mixtral.serving.settings import ServerSettings

if TYPE_CHECKING:
    from neuron_mixtral.engine.session import Session

log = logging.getLogger(__name__)

_STOP_SIGNALS = signal.SIGTERM, signal.SIGINT
_POLL_SECONDS = 0.1
# Python's default lets the HTTP thread keep the GIL for 5 ms while a device waits for its step.
_SWITCH_SECONDS = 0.0005
# Longer than a load balancer keeps an idle connection, so that it is never ours that closes one.
_KEEP_ALIVE_SECONDS = 75
_LAST_WORDS_SECONDS = 1  # for clients to read what is left, once the server stops


class _Http(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up on stalled clients, so that their requests end as any disconnect does."""
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def serve(settings: ServerSettings, name: str, load: Callable[[], "Session"]) -> None:
    """Returns after SIGTERM. /ping answers 503 from the start until the model is warm."""
    with never_blocking(sys.stdout) as out, never_blocking(sys.stderr) as err, redirect_stderr(err):
        request_log.addHandler(logging.StreamHandler(out))
        request_log.setLevel(logging.INFO)
        request_log.propagate = False
        session = _serve(settings, name, load)
    if not session.worker.stopped:  # Python's own exit would wait for that step
        os._exit(1)


def _serve(settings: ServerSettings, name: str, load: Callable[[], "Session"]) -> "Session":
    service, listener = Service(settings), _listen(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    config = uvicorn.Config(
        create_app(service),
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    http = _Http(config)
    thread = threading.Thread(target=http.run, args=[[listener]], name="http", daemon=True)
    thread.start()
    log.info("Listening on %s", address)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # nothing to drain yet
    try:
        with closing(load()) as session:
            _warm_up(session)
            service.metrics.engine = session.worker.engine
            _run(service, Model.of(session, settings, name), address)
    finally:
        http.should_exit = True
        thread.join(_LAST_WORDS_SECONDS + 2)
    return session


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as fault:
        raise SettingsError(f"cannot listen on {host!r}, port {port}: {fault}") from None
    # Inherited by each connection: a token must not wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _warm_up(session: "Session") -> None:
    list(session.run(session.requests([[0]], None, {"max_new_tokens": 2, "do_sample": True})))
    with suppress(RequestError):  # there may be no template; if there is, it is now compiled
        session.prompts.encode_chat([{"role": "user", "content": "Hello"}])
    # A full collection over torch's and transformers' objects would stall every stream.
    gc.collect()
    gc.freeze()
    sys.setswitchinterval(_SWITCH_SECONDS)


def _run(service: Service, model: Model, address: str) -> None:
    settings, worker, stop_by = service.settings, model.worker, float("inf")

    def drain(*_: Any) -> None:
        nonlocal stop_by
        stop_by = time.monotonic() + (0 if service.draining else settings.grace)
        service.draining = True

    for number in _STOP_SIGNALS:
        signal.signal(number, drain)
    service.model = model
    log.info("Ready on %s", address)

    is_reported = False
    while time.monotonic() < stop_by and (service.open_exchanges or not service.draining):
        time.sleep(_POLL_SECONDS)
        if worker.step_seconds > settings.step_timeout:
            worker.abort(BackendError(f"a step has hung for over {settings.step_timeout:g} s"))
        if worker.failure and not is_reported:
            log.error("Unhealthy from now on: %s", worker.failure)
            is_reported = True
    if service.open_exchanges:
        worker.abort(BackendError("the server shut down before this answer was finished"))
    log.info("Stopping")
