"""Places in the queue. A body holds its own from its upload until its reply has been sent."""

from neuron_mixtral.errors import NeuronMixtralError, RequestError


class Refusal(NeuronMixtralError):
    """An error with an HTTP status of its own. The log gets its `reason`, never its message."""

    def __init__(self, status: int, message: str, reason: str = "invalid_request") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class Places:
    """One for each answer that can run or wait. For the event loop's thread only."""

    def __init__(self, slots: int, max_queue: int) -> None:
        self.max_queue = max_queue
        self.capacity = self.free = slots + max_queue


class Claim:
    """What one body holds: places, and memory for its reply."""

    def __init__(self, places: Places, max_reply_bytes: int) -> None:
        self._places, self._max_reply_bytes = places, max_reply_bytes
        self.count = 0
        self._reply_bytes = 0

    def require(self, count: int) -> None:
        """Hold `count` places in all, or refuse the body."""
        places = self._places
        if count > places.capacity:
            raise RequestError(f"{count} answers are more than the {places.capacity} that can wait")
        if count > self.count + places.free:
            message = f"the queue is full: {places.max_queue} requests can wait"
            raise Refusal(429, message, "queue_full")
        self.grow(count)

    def grow(self, count: int) -> int:
        """Hold up to `count` places in all, as far as they are free. Gives how many are new."""
        more = max(0, min(count - self.count, self._places.free))
        self._places.free -= more
        self.count += more
        return more

    def keep(self, size: int) -> None:
        """Count more of the reply as waiting to be sent, or refuse the body."""
        self._reply_bytes += size
        if self._reply_bytes > self._max_reply_bytes:
            raise Refusal(
                413,
                f"the reply outgrew {self._max_reply_bytes} bytes; ask for fewer answers, tokens "
                "or alternatives at once",
                "reply_too_large",
            )

    def forget(self, size: int) -> None:
        self._reply_bytes -= size

    def release(self) -> None:
        self._places.free += self.count
        self.count = 0
