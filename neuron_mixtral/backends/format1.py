"""All that running the graphs of a format 1 artifact needs. Their bytes fix every rule here.

Those graphs have no pages. Each running sequence has a slot, which is a ring of R cells and one
scratch cell: position p lives in cell p mod R, and R is the window or else the longest length. A
graph either decodes a batch or reads one chunk of one prompt, and reads the first `context` cells
of each ring. To the scheduler, a slot is one page as long as `max_length`.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from neuron_mixtral.backends.compiled import Packed
from neuron_mixtral.backends.weights import Read, Shards
from neuron_mixtral.batching.pages import Reservation
from neuron_mixtral.batching.sequence import Sequence
from neuron_mixtral.core import progress
from neuron_mixtral.core.config import ModelConfig
from neuron_mixtral.core.graph import TensorSpec
from neuron_mixtral.core.settings import Settings, ceil_div
from neuron_mixtral.core.step import Bucket, Lane, Row, Step
from neuron_mixtral.model.codecs import Int8, Plain, as_floats
from neuron_mixtral.model.rotary import rotary_table

_HEADER = 3  # a packed row is its start, its length and its slot, then its tokens
_MATRICES = ("qkv", "out", "gate", "up", "down", "head")  # stored as [..., out, in]


def cells_read(bucket: Bucket) -> int:
    return bucket.main_lane.batch * bucket.main_lane.context


def contracted_first(shards: Shards) -> Shards:
    """Stored weights of one rank, as today's eager backends take them."""
    for name, shard in shards:
        is_matrix = name.rpartition(".")[2] in (*_MATRICES, "router")
        yield name, (lambda rank, shard=shard: shard(rank).mT) if is_matrix else shard  # type: ignore[misc]


@dataclass(frozen=True)
class RingWire:
    """A `compiled.Wire`."""

    config: ModelConfig
    settings: Settings
    buckets: Collection[Bucket]

    @property
    def ring(self) -> int:
        return min(self.settings.positions, self.config.sliding_window or self.settings.positions)

    def prices(self) -> dict[Bucket, float]:
        """The graphs as the scheduler is to see them. A smaller one is never slower."""
        page, offered = self.settings.positions, {}
        for bucket in self.buckets:
            batch, width, context = bucket.main_lane
            if width == 1:
                offered[Bucket(decode=Lane(batch, 1, batch * page))] = float(batch)
            if width > 1 or self.settings.chunk_size == 1:
                # One that cannot read a whole ring is offered only for a prompt's first chunk.
                lane = Lane(1, width, page if context == self.ring else 0)
                offered[Bucket(prompt=lane)] = 1 + width / self.settings.chunk_size
        return offered

    def pack(self, step: Step) -> Packed:
        """Into the cheapest graph that holds the rows. A wrapped row needs its whole ring."""
        rows = step.rows
        width = max(len(row.tokens) for row in rows)
        context = min(self.ring, max(row.start for row in rows))
        needed = len(rows), width, context
        fitting = [b for b in self.buckets if all(map(int.__ge__, b.main_lane, needed))]
        return self._packed(rows, min(fitting, key=lambda b: (b.main_lane.width, b.main_lane)))

    def idle(self, bucket: Bucket) -> Packed:
        return self._packed([], bucket)

    def residents(self, device: object) -> None:
        """Its graphs have no places for adapters."""

    def _packed(self, rows: list[Row], bucket: Bucket) -> Packed:
        batch, width, _ = bucket.main_lane
        # A graph with a row for every slot reads row i from slot i.
        by_slot = batch == self.settings.max_running
        places = [row.pages[0] if by_slot else index for index, row in enumerate(rows)]
        table = np.zeros((batch, _HEADER + width), np.int32)
        draws = np.tile(np.array([0, 0, 1, 0, 0], np.float32), (batch, 1))
        for place, row in zip(places, rows, strict=True):
            fields = row.start, len(row.tokens), row.pages[0], *row.tokens
            table[place, : len(fields)], draws[place] = fields, row.draw[:5]
        return Packed(bucket, {"rows": table, "draws": draws}, places, table[:, _HEADER])

    def specs(self, bucket: Bucket) -> dict[str, TensorSpec]:
        batch, width, _ = bucket.main_lane
        return {
            "rows": TensorSpec((batch, _HEADER + width), "int32"),
            "draws": TensorSpec((batch, 5), "float32"),
            "tokens": TensorSpec((batch,), "int32"),
            "logprobs": TensorSpec((batch,), "float32"),
            "logits": TensorSpec((batch, self.config.vocab_size), "float32"),
            **self._cache_specs(),
            **self.weight_specs(),
        }

    def _cache_specs(self) -> dict[str, TensorSpec]:
        cells = self.settings.max_running * (self.ring + 1)
        shape = cells, len(self._heads(0)[1]), self.config.head_dim
        return {
            f"layers.{index}.{role}": TensorSpec(shape, self.settings.dtype)
            for index in range(self.config.layers)
            for role in ("keys", "values")
        }

    def weight_specs(self) -> dict[str, TensorSpec]:
        specs = {}
        for name, whole in self._shapes().items():
            shape, role = list(whole), name.rpartition(".")[2]
            if cut := self._cut(role, 0):
                shape[cut[0]] = len(cut[1])
            specs[name] = TensorSpec(tuple(shape), self._dtype(role))
            if specs[name].dtype == "int8":
                specs[f"{name}.scale"] = TensorSpec(tuple(shape[:-1]), "float32")
        return specs

    def shards(self, read: Read) -> Shards:
        def sharded(role: str, whole: Tensor) -> Callable[[int], Tensor]:
            def shard(rank: int) -> Tensor:
                axis, entries = self._cut(role, rank) or (whole.dim(), torch.empty(0))
                if axis == whole.dim():  # so also the scales of a matrix that is cut by input
                    return whole
                is_padding = entries >= whole.shape[axis]
                taken = whole.index_select(axis, entries.masked_fill(is_padding, 0))
                return taken.index_fill_(axis, is_padding.nonzero()[:, 0], 0)

            return shard

        names = list(self._shapes())
        for name in progress.track(names, "Loading weights", len(names)):
            role = name.rpartition(".")[2]
            if name == "rotary":
                whole = rotary_table(self.config, self.settings.positions)
            elif role.startswith("qkv"):
                whole = torch.cat([as_floats(read(name.replace("qkv", part))) for part in "qkv"])
            else:
                whole = as_floats(read(name))
            dtype = self._dtype(role)
            parts = (Int8() if dtype == "int8" else Plain(dtype)).encode(name, whole)
            yield from ((name + suffix, sharded(role, part)) for suffix, part in parts.items())

    def _dtype(self, role: str) -> str:
        if role in ("router", "rotary"):
            return "float32"
        return "int8" if self.settings.quantize and role in _MATRICES else self.settings.dtype

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        config = self.config
        hidden, ffn, experts = config.hidden_size, config.ffn_size, config.experts
        qkv = (config.heads + 2 * config.kv_heads) * config.head_dim
        layer: dict[str, tuple[int, ...]] = {
            "attention_norm": (hidden,),
            "qkv": (qkv, hidden),
            **({"qkv_bias": (qkv,)} if config.qkv_bias else {}),
            "out": (hidden, config.heads * config.head_dim),
            "ffn_norm": (hidden,),
            **({"router": (experts, hidden)} if experts > 1 else {}),
            **dict.fromkeys(("gate", "up"), (experts, ffn, hidden)),
            "down": (experts, hidden, ffn),
        }
        return {
            "rotary": (self.settings.positions, config.head_dim),
            **dict.fromkeys(("embedding", "head"), (config.vocab_size, hidden)),
            "norm": (hidden,),
            **{f"layers.{i}.{role}": s for i in range(config.layers) for role, s in layer.items()},
        }

    def _cut(self, role: str, rank: int) -> tuple[int, Tensor] | None:
        """The axis that a weight is cut along, and a rank's entries. Past its end they are zero."""
        config, ranks = self.config, self.settings.tp_degree
        if role in ("qkv", "qkv_bias", "out"):
            heads, kv = self._heads(rank)
            for first in (config.heads, config.heads + config.kv_heads) if role != "out" else ():
                heads += [first + head for head in kv]
            entries = torch.tensor(heads)[:, None] * config.head_dim + torch.arange(config.head_dim)
            return int(role == "out"), entries.flatten()
        ffn = config.ffn_size
        ffn = ffn // ranks if ffn % ranks == 0 else ceil_div(ffn, ranks * 8) * 8
        cuts = {
            **dict.fromkeys(("gate", "up"), (1, ffn)),
            "down": (2, ffn),
            "head": (0, ceil_div(config.vocab_size, ranks)),
            "embedding": (1, ceil_div(config.hidden_size, ranks)),
        }
        if role not in cuts:
            return None
        axis, size = cuts[role]
        return axis, torch.arange(rank * size, (rank + 1) * size)

    def _heads(self, rank: int) -> tuple[list[int], list[int]]:
        """A rank's query heads and KV heads. A head of zeros has a number past all the others."""
        total, ranks, absent = self.config.kv_heads, self.settings.tp_degree, 3 * self.config.heads
        each, copies = ceil_div(total, ranks), max(1, ranks // total)
        group = self.config.heads // total
        taken = ceil_div(group, copies)
        kv = [rank // copies * each + index for index in range(each)]
        members = [rank % copies * taken + index for index in range(taken)]
        heads = [k * group + m if k < total and m < group else absent for k in kv for m in members]
        return heads, [head if head < total else absent for head in kv]


class Slots:
    """A `pages.Pool` of rings. A free one keeps its tokens, so a chat's next turn can go on."""

    longest = None

    def __init__(self, wire: RingWire) -> None:
        self.count, self.page_size = wire.settings.max_running, wire.settings.positions
        self._ring = Reservation(1, wire.ring, wire.config.sliding_window)
        # The salt and the cached tokens of each free slot, longest unused first.
        self.free: dict[int, tuple[str | None, list[int]]]
        self.free = {slot: (None, []) for slot in range(self.count)}
        # How far each ring has been written. That is beyond its tokens if an owner went back.
        self._reached = [0] * self.count

    @property
    def in_use(self) -> int:
        return self.count - len(self.free)

    @property
    def references(self) -> int:
        return self.in_use

    def reserve(self, rows: int) -> Reservation:
        return self._ring

    def promiser(self, sequence: Sequence) -> None:
        """A slot in use is never shared."""

    def admit(self, sequence: Sequence, spare: int, most_references: int) -> bool:
        """Take the slot that has been unused longest, unless another saves more tokens than it
        would lose. So chats that share only their opening do not evict each other."""
        reusable = {slot: self._reusable(slot, sequence) for slot in self.free}
        oldest = next(iter(self.free))

        def gain(slot: int) -> int:
            lost = 0 if slot == oldest else len(self.free[slot][1]) - reusable[slot]
            return reusable[slot] - lost

        slot = max(self.free, key=gain)
        del self.free[slot]
        if not reusable[slot]:
            self._reached[slot] = 0
        sequence.pages, sequence.num_computed = (slot,), reusable[slot]
        sequence.num_covered = sequence.next_advance = self.page_size
        return True

    def extend(self, sequence: Sequence, end: int) -> None:
        """A slot has room from the start."""

    def trim(self, sequence: Sequence) -> None:
        """Its graphs take no drafts."""

    def advance(self, sequence: Sequence) -> None:
        """A ring overwrites what has left the window by itself."""

    def release(self, sequence: Sequence) -> None:
        [slot], held = sequence.pages, sequence.tokens[: sequence.num_computed]
        self.free[slot] = sequence.params.cache_salt, held
        self._reached[slot] = max(self._reached[slot], sequence.num_computed)
        sequence.pages = ()

    def forget_since(self, step: int) -> None:
        self.free = {slot: (None, []) for slot in self.free}

    def begin_step(self, step: int) -> None:
        """No slot is dated, so `forget_since` forgets them all."""

    def _reusable(self, slot: int, sequence: Sequence) -> int:
        """How many of the prompt's tokens a slot holds. The last is always computed, as its logits
        are needed."""
        (salt, held), prompt = self.free[slot], sequence.tokens
        low, high = 0, min(len(held), len(prompt) - 1) if salt == sequence.params.cache_salt else 0
        while low < high:  # by bisection over slices, which compare in C
            middle = (low + high + 1) // 2
            is_equal = held[low:middle] == prompt[low:middle]
            low, high = (middle, high) if is_equal else (low, middle - 1)
        return low if self._ring.can_resume(low, self._reached[slot]) else 0
