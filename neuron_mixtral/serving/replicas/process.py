"""The server's hold on one replica's process. No call here waits for that process."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from queue import SimpleQueue

from neuron_mixtral.errors import BackendError
from neuron_mixtral.serving.replicas.messages import Ended, FromReplica, Load, ToReplica

_STDERR = 2
Receiver = Callable[[FromReplica], None]  # called on a thread of this process's own


def python_command(*arguments: str) -> tuple[list[str], dict[str, str]]:
    """A Python that imports just what this one does, and the variables that make it so."""
    return [sys.executable, "-P", *arguments], {"PYTHONPATH": os.pathsep.join(sys.path)}


class Process:
    """Start it on the main thread: Linux ends a replica when the thread that started it ends."""

    def __init__(
        self, index: int, load: Load, environment: Mapping[str, str], receive: Receiver
    ) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command, path = python_command("-m", __package__, str(index), str(theirs.fileno()))
            self._process = subprocess.Popen(
                command,
                env={**environment, **path},
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # stdout is the request log
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # so that Ctrl-C reaches only the server, which drains
            )
        self.pid = self._process.pid
        self._outbox: SimpleQueue[ToReplica | None] = SimpleQueue()
        self.send(load)
        self._writer = threading.Thread(target=self._write, name="to replica", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, args=[receive], name="replica", daemon=True).start()

    @property
    def is_gone(self) -> bool:
        """Only then are its cores free."""
        return self._process.poll() is not None

    def send(self, message: ToReplica) -> None:
        self._outbox.put(message)

    def kill(self) -> None:
        if self._process.returncode is None:  # later, the number may be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _write(self) -> None:
        with suppress(OSError):  # the reader sees that it has died
            while (message := self._outbox.get()) is not None:
                self._connection.send(message)
                del message

    def _read(self, receive: Receiver) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    receive(self._connection.recv())
        finally:
            self.kill()  # whatever it had started
            receive(Ended(BackendError(f"its process {self._last_words()}")))
            self._outbox.put(None)
            self._writer.join()
            self._connection.close()

    def _last_words(self) -> str:
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:  # a large one takes a while to give up its memory
            return "ended"
        return f"was ended by signal {-status}" if status < 0 else f"ended with status {status}"
