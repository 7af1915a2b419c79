"""The cache's slots, and the prefixes that free ones still hold."""

from neuron_mixtral.model.window import window_start


def can_resume(position: int, reached: int, ring: int, window: int | None) -> bool:
    """Whether a ring written up to `reached` still holds all that `position` attends to."""
    return window_start(position, window) >= reached - ring


class Slots:
    def __init__(self, count: int, ring: int, window: int | None) -> None:
        self.count, self.ring, self.window = count, ring, window
        # Each free slot's cached tokens, longest unused first.
        self.free: dict[int, list[int]] = {slot: [] for slot in range(count)}
        # How far each ring has been written. Above what it holds, if its last owner went back.
        self._reached = [0] * count

    def acquire(self, prompt: list[int]) -> tuple[int, int]:
        """Take a free slot: its number, and how many of the prompt's tokens it already holds.

        That is the longest unused, unless another saves more tokens than it would lose. So chats
        that share only their opening do not evict each other.
        """
        reusable = {slot: self._reusable(slot, prompt) for slot in self.free}
        oldest = next(iter(self.free))

        def gain(slot: int) -> int:
            lost = 0 if slot == oldest else len(self.free[slot]) - reusable[slot]
            return reusable[slot] - lost

        slot = max(self.free, key=gain)
        del self.free[slot]
        if not reusable[slot]:
            self._reached[slot] = 0
        return slot, reusable[slot]

    def release(self, slot: int, held: list[int]) -> None:
        self.free[slot] = held
        self._reached[slot] = max(self._reached[slot], len(held))

    def _reusable(self, slot: int, prompt: list[int]) -> int:
        # The prompt's last token is always computed, as its logits are needed.
        held = self.free[slot]
        match = _common_prefix(held, prompt, min(len(held), len(prompt) - 1))
        return match if can_resume(match, self._reached[slot], self.ring, self.window) else 0


def _common_prefix(a: list[int], b: list[int], limit: int) -> int:
    """By bisection over slices, which compare in C."""
    low, high = 0, limit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
