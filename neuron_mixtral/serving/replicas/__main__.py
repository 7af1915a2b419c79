"""A replica's process. Its arguments are its index, and the descriptor of its socket."""

import ctypes
import logging
import os
import signal
import sys
from contextlib import redirect_stderr
from multiprocessing.connection import Connection

from neuron_mixtral.core import progress
from neuron_mixtral.serving.background_output import never_blocking

_PR_SET_PDEATHSIG = 1


def main(index: int, descriptor: int) -> None:
    if sys.platform == "linux":  # a closed socket ends it too, but not if it is frozen
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A service manager signals every process at once, and the server must be left to drain.
    signal.signal(signal.SIGTERM, lambda *_: None)
    for handler in progress.log.handlers:
        handler.setFormatter(logging.Formatter(f"replica {index}: %(message)s"))

    from neuron_mixtral.serving.replicas.child import Child  # slow, so after the above

    with never_blocking(sys.stderr) as errors, redirect_stderr(errors):
        has_stopped = Child(Connection(descriptor)).run()
    if not has_stopped:
        os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
