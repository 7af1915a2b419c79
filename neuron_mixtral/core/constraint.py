"""What the engine needs of a grammar."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np


class Constraint(Protocol):
    """Follows one answer, on the engine's thread. A `RequestError` ends that request alone."""

    def allowed(self) -> "np.ndarray | None":
        """The tokens that may come next, or None for any.

        Token t is bit t % 32 of word t // 32, in int32. The next call may reuse the array.
        """
        ...

    def accept(self, token: int) -> None:
        """Called for each token of the answer, in order. None is ever taken back."""
        ...
