"""The cache's slots, and the prefixes that free ones still hold."""

from neuron_mixtral.model.window import window_start

# A shorter match, such as a chat template's opening, is not worth another prefix's eviction.
MIN_MATCH = 16


class Slots:
    def __init__(self, count: int, ring: int, window: int | None) -> None:
        self.count, self.ring, self.window = count, ring, window
        # Each free slot's cached tokens, longest unused first.
        self.free: dict[int, list[int]] = {slot: [] for slot in range(count)}

    def acquire(self, prompt: list[int]) -> tuple[int, int]:
        """Take a free slot: its number, and how many of the prompt's tokens it already holds."""
        reusable = {slot: self._reusable(held, prompt) for slot, held in self.free.items()}
        slot = max(reusable, key=reusable.__getitem__)
        if reusable[slot] < min(MIN_MATCH, len(self.free[slot])):
            slot = next(iter(self.free))
        del self.free[slot]
        return slot, reusable[slot]

    def release(self, slot: int, held: list[int]) -> None:
        self.free[slot] = held

    def _reusable(self, held: list[int], prompt: list[int]) -> int:
        # The prompt's last token is always computed, as its logits are needed.
        match = _common_prefix(held, prompt, min(len(held), len(prompt) - 1))
        oldest_kept = len(held) - self.ring  # a ring that has wrapped has lost its beginning
        return match if window_start(match, self.window) >= oldest_kept else 0


def _common_prefix(a: list[int], b: list[int], limit: int) -> int:
    """By bisection over slices, which compare in C."""
    low, high = 0, limit
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if a[low:middle] == b[low:middle] else (low, middle - 1)
    return low
