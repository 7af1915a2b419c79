"""The pool of cache pages: who holds each, and which prefix it stands for.

A full page is named by a hash of its tokens and its parent's name, so equal names mean equal
prefixes. A named page is never written again, and is shared by counting references. A free page
keeps its name until it is needed, least recently used first.
"""

import hashlib
from array import array
from collections import OrderedDict
from typing import NamedTuple, Protocol

from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core.settings import Settings, ceil_div
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.model.window import window_start


class Reservation(NamedTuple):
    """Pages that a row keeps for good, and goes round as a ring."""

    pages: int
    cells: int
    window: int | None

    def can_resume(self, position: int, reached: int) -> bool:
        """Whether a ring written up to `reached` still holds all that `position` attends to."""
        return window_start(position, self.window) >= reached - self.cells


class Pool(Protocol):
    """What the scheduler needs of the cache. See `PagePool`."""

    count: int
    page_size: int

    @property
    def longest(self) -> int | None: ...

    @property
    def in_use(self) -> int: ...

    @property
    def references(self) -> int: ...

    def reserve(self, rows: int) -> Reservation: ...

    def promiser(self, sequence: Sequence) -> Sequence | None: ...

    def admit(self, sequence: Sequence, spare: int, most_references: int) -> bool: ...

    def extend(self, sequence: Sequence, end: int) -> None: ...

    def trim(self, sequence: Sequence) -> None: ...

    def advance(self, sequence: Sequence) -> None: ...

    def release(self, sequence: Sequence) -> None: ...

    def begin_step(self, step: int) -> None: ...

    def forget_since(self, step: int) -> None: ...


class PagePool:
    def __init__(self, settings: Settings, window: int | None) -> None:
        self.count, self.page_size, self.window = settings.pages, settings.page_size, window
        self._span = settings.span(window)
        # The most tokens that one sequence can have cached, if the pool is what limits it.
        holds_a_window = self._span <= min(self.count, settings.span(None) - 1)
        is_enough = holds_a_window or settings.cache_tokens >= settings.positions
        self.longest = None if is_enough else settings.cache_tokens
        self.references = 0  # above `in_use` where pages are shared
        self.holders: dict[int, int] = {}  # for each page in use
        # Free pages, in the order that they are taken. A page that was never used costs a CPU no
        # memory, so those that have been come first, unless they hold a prefix.
        self._blank: list[int] = []
        self._first_unused = 0
        self._kept: OrderedDict[int, None] = OrderedDict()
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, tuple[bytes, int]] = {}  # and the step that named it
        self._promised: dict[bytes, Sequence] = {}  # prompt pages that are still to be computed
        self._step = 0

    @property
    def in_use(self) -> int:
        return len(self.holders)

    def reserve(self, rows: int) -> Reservation:
        """Divide the pool among rows that the scheduler does not run. Row i's pages come i-th."""
        pages = self.count // rows
        if pages < self._span:
            raise SettingsError(
                f"{rows} rows that keep their pages need cache_tokens "
                f"{rows * self._span * self.page_size}, not {self.count * self.page_size}"
            )
        return Reservation(pages, pages * self.page_size, self.window)

    def promiser(self, sequence: Sequence) -> Sequence | None:
        """The running sequence that is about to compute pages that this one could share."""
        if sequence.awaited_name not in self._promised:
            promised = (
                name for name in reversed(self._shareable(sequence)) if name in self._promised
            )
            sequence.awaited_name = next(promised, b"")
        return self._promised.get(sequence.awaited_name)

    def admit(self, sequence: Sequence, spare: int, most_references: int) -> bool:
        """Give a sequence its longest cached prefix, and pages for the rest of what it knows.

        Does nothing unless `spare` more pages would still be free, and within `most_references`.
        """
        names, size = self._shareable(sequence), self.page_size
        first, end = self._cached_prefix(names)
        shared = [self._by_name[name] for name in names[first:end]]
        total = min(ceil_div(len(sequence.tokens), size) - first, self._span)
        taken = total - sum(page in self.holders for page in shared)
        if taken + spare > self.count - self.in_use:
            return False
        if self.references + total + spare > most_references:
            return False
        for page in shared:
            self._kept.pop(page, None)
            self.holders[page] = self.holders.get(page, 0) + 1
        self.references += len(shared)
        sequence.pages, sequence.first_page, sequence.num_named = tuple(shared), first, end
        sequence.num_computed = sequence.num_covered = end * size
        sequence.next_advance = 0
        self.extend(sequence, (first + total) * size)
        for name in sequence.page_names[end:]:
            self._promised.setdefault(name, sequence)
        return True

    def extend(self, sequence: Sequence, end: int) -> None:
        """Add pages for the positions before `end`, or as many as are free."""
        wanted = ceil_div(end - sequence.num_covered, self.page_size)
        pages = [self._take() for _ in range(min(wanted, self.count - self.in_use))]
        sequence.pages += tuple(pages)
        sequence.num_covered += len(pages) * self.page_size

    def trim(self, sequence: Sequence) -> None:
        """Give back the pages that hold only rejected drafts."""
        if count := (sequence.num_covered - sequence.num_computed) // self.page_size:
            self._drop(sequence.pages[-count:])
            sequence.pages = sequence.pages[:-count]
            sequence.num_covered -= count * self.page_size

    def advance(self, sequence: Sequence) -> None:
        """Once a step is scheduled: name the pages that it fills, and let go behind the window.

        Only later steps can find or take those pages, and they run after it.
        """
        self._name_full_pages(sequence)
        behind = window_start(sequence.num_computed, self.window) // self.page_size
        if (count := behind - sequence.first_page) > 0:
            self._drop(sequence.pages[:count])
            sequence.pages, sequence.first_page = sequence.pages[count:], behind
        sequence.next_advance = 0 if self.window else (sequence.num_named + 1) * self.page_size

    def release(self, sequence: Sequence) -> None:
        self._name_full_pages(sequence)
        for name in sequence.page_names[sequence.num_named :]:
            if self._promised.get(name) is sequence:
                del self._promised[name]
        self._drop(sequence.pages[::-1])  # so that a prefix is evicted from its end
        sequence.pages = ()

    def begin_step(self, step: int) -> None:
        self._step = step

    def forget_since(self, step: int) -> None:
        """Let nobody find the pages that were named in that step or after it."""
        for page in [page for page, (_, named) in self._names.items() if named >= step]:
            del self._by_name[self._names.pop(page)[0]]
            if page in self._kept:
                del self._kept[page]
                self._blank.append(page)

    def _shareable(self, sequence: Sequence) -> list[bytes]:
        """The names of its full pages. The last token is always computed, for its logits."""
        self._hash(sequence, len(sequence.tokens) // self.page_size)
        end = min(len(sequence.tokens) - 1, sequence.first_unscored)
        return sequence.page_names[: end // self.page_size]

    def _cached_prefix(self, names: list[bytes]) -> tuple[int, int]:
        """The range of pages to share: the furthest one that has all that its next token sees."""
        best, unbroken_from = (0, 0), 0
        for end, name in enumerate(names, 1):
            if name not in self._by_name:
                if not self.window:
                    break
                unbroken_from = end
                continue
            first = window_start(end * self.page_size, self.window) // self.page_size
            if first >= unbroken_from:
                best = first, end
        return best

    def _hash(self, sequence: Sequence, pages: int) -> None:
        names, size = sequence.page_names, self.page_size
        salt = sequence.params.cache_salt, sequence.params.adapter
        for index in range(len(names), pages):
            parent = names[-1] if names else _digest(ascii(salt).encode(), b"salt")
            tokens = array("i", sequence.tokens[index * size : (index + 1) * size])
            names.append(_digest(parent + tokens.tobytes(), b"page"))

    def _name_full_pages(self, sequence: Sequence) -> None:
        """A page whose last token is still being drawn is named a step later."""
        full = min(sequence.num_computed, len(sequence.tokens)) // self.page_size
        self._hash(sequence, full)
        for index in range(sequence.num_named, full):
            name = sequence.page_names[index]
            self._promised.pop(name, None)
            if index >= sequence.first_page and name not in self._by_name:
                page = sequence.pages[index - sequence.first_page]
                self._by_name[name], self._names[page] = page, (name, self._step)
        sequence.num_named = max(sequence.num_named, full)

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._first_unused < self.count:
            page, self._first_unused = self._first_unused, self._first_unused + 1
        else:
            page, _ = self._kept.popitem(last=False)
            del self._by_name[self._names.pop(page)[0]]
        self.holders[page] = 1
        self.references += 1
        return page

    def _drop(self, pages: tuple[int, ...]) -> None:
        self.references -= len(pages)
        for page in pages:
            if holders := self.holders.pop(page) - 1:
                self.holders[page] = holders
            elif page in self._names:
                self._kept[page] = None
            else:
                self._blank.append(page)


def _digest(data: bytes, purpose: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=32, person=purpose).digest()
