"""What the server knows of one replica, through all the lives of its process."""

from collections import Counter
from typing import Protocol

from neuron_mixtral.engine.worker import Listener
from neuron_mixtral.errors import NeuronMixtralError
from neuron_mixtral.serving.engines import Status
from neuron_mixtral.serving.replicas.messages import Ready, ToReplica
from neuron_mixtral.serving.replicas.routing import Prefixes
from neuron_mixtral.serving.replicas.tickets import Ticket

_FIRST_PAUSE, _LONGEST_PAUSE = 1, 60  # seconds before a restart, which double in between
_STEADY_SECONDS = 300  # after so long in service, earlier failures are forgotten
_LEVELS = "running", "waiting", "pages", "pages_in_use"  # the stats that end with a process


class Link(Protocol):
    """A replica's process."""

    pid: int

    @property
    def is_gone(self) -> bool: ...

    def send(self, message: ToReplica) -> None: ...

    def kill(self) -> None: ...


class Replica:
    """Loading, then well, then down until `restart_at`. Times are on its pool's clock."""

    link: Link

    def __init__(self, index: int) -> None:
        self.index = index
        self.is_well = False
        self.failure: NeuronMixtralError | None = None  # while it is down
        self.tickets: dict[int, tuple[Ticket, Listener]] = {}
        self.prefixes, self.last_chosen = Prefixes(0), 0
        self.lives = 0
        self.load_seconds: float | None = None  # that its first life took
        self.heard_at = self.restart_at = self.busy_seconds = 0.0
        self.stats: dict[str, int] = {}
        self._earlier_stats: Counter[str] = Counter()
        self._well_since = self._pause = 0.0

    @property
    def load(self) -> int:
        return len(self.tickets)

    def status(self) -> Status:
        stats = self._earlier_stats.copy()
        stats.update(self.stats)
        return Status(self.is_well, self.load, self.lives - 1, stats)

    def begin(self, now: float) -> None:
        self.lives += 1
        self.failure, self.heard_at = None, now

    def come_up(self, ready: Ready, now: float) -> None:
        if self.load_seconds is None:
            self.load_seconds = now - self.heard_at
        self.is_well, self._well_since, self.busy_seconds = True, now, 0.0
        self.stats, self.prefixes = ready.stats, Prefixes(ready.stats["pages"])

    def go_down(self, failure: NeuronMixtralError, now: float) -> list[tuple[Ticket, Listener]]:
        """Gives the requests that it had."""
        if self.is_well and now - self._well_since >= _STEADY_SECONDS:
            self._pause = 0
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        self.is_well, self.failure, self.restart_at = False, failure, now + self._pause
        self._earlier_stats.update(self.stats | dict.fromkeys(_LEVELS, 0))
        orphans, self.tickets, self.stats = self.tickets, {}, {}
        return list(orphans.values())
