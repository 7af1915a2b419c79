"""A child of `trial.in_child`. It finds a call in a file, and leaves the result there."""

import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from neuron_mixtral.errors import NeuronMixtralError


def _end_with_the_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main(path: Path) -> None:
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    function, arguments = pickle.loads(path.read_bytes())
    try:
        result = function(*arguments)
    except NeuronMixtralError as fault:
        result = fault
    path.write_bytes(pickle.dumps(result))
    os._exit(0)  # a rank may be stuck in the runtime


if __name__ == "__main__":
    main(Path(sys.argv[1]))
