"""Which adapter has which of the reserved places."""

from collections import Counter, OrderedDict

from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core.adapter import Placed


class AdapterPlaces:
    """A sequence holds its adapter's place until it ends, also while it is preempted."""

    def __init__(self, count: int) -> None:
        self._count, self.loads = count, 0
        self._places: OrderedDict[str, int] = OrderedDict()  # least recently used first
        self._users: Counter[str] = Counter()

    def take(self, sequence: Sequence) -> bool:
        """False if its adapter has no place, and every place is in use."""
        assert sequence.adapter
        name, places = sequence.adapter.name, self._places
        if name not in places:
            if len(places) < self._count:
                places[name] = len(places)
            elif idle := next((each for each in places if not self._users[each]), None):
                places[name] = places.pop(idle)
            else:
                return False
            self.loads += 1
        self._users[name] += 1
        sequence.placed = Placed(places[name], sequence.adapter)
        return True

    def release(self, sequence: Sequence) -> None:
        if sequence.placed:
            self._users[sequence.placed.adapter.name] -= 1
            self._places.move_to_end(sequence.placed.adapter.name)
        sequence.adapter = sequence.placed = None  # its weights may be large
