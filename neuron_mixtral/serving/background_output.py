"""Stdout and stderr that never make the server wait for whoever reads them."""

import io
import json
import os
import select
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

BACKLOG_BYTES = 2**20
_FLUSH_SECONDS = 1


class BackgroundOutput(io.TextIOBase):
    """Writes on a thread. What does not fit the backlog is dropped, and a line says how much."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._backlog, self._lost_lines = bytearray(), 0
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="output", daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        with self._changed:
            if self._lost_lines or len(self._backlog) >= BACKLOG_BYTES:
                self._lost_lines += text.count("\n")
            else:
                self._backlog += text.encode(errors="backslashreplace")
            self._changed.notify_all()
        return len(text)

    def drain(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, seconds)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._backlog)
                data = bytes(self._backlog)
            try:
                written = os.write(self._descriptor, data)
            except BlockingIOError:  # whoever shares the pipe has made it non-blocking
                select.select([], [self._descriptor], [])
                continue
            except OSError:  # the reader has gone for good
                written = len(data)
            with self._changed:
                del self._backlog[:written]
                if self._lost_lines and not self._backlog:
                    self._backlog += json.dumps({"lost_lines": self._lost_lines}).encode() + b"\n"
                    self._lost_lines = 0
                self._changed.notify_all()


@contextmanager
def never_blocking(stream: TextIO) -> Iterator[Any]:
    """A stand-in for `stream`, or the stream itself if no reader can hold it up."""
    try:
        can_block = not stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
    except (AttributeError, OSError):  # closed at the start, or in memory
        can_block = False
    if not can_block:
        yield stream
        return
    stream.flush()
    output = BackgroundOutput(stream.fileno())
    try:
        yield output
    finally:
        output.drain(_FLUSH_SECONDS)
