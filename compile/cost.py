"""What a graph makes one core do, counted from its HLO. A model: the compiler may do otherwise.

`Work` gives its price in seconds. `Cost` gives totals, with these bytes of device memory:
- a gather or slice of a parameter that feeds a product costs its own size, read once;
- any other use of a parameter costs the whole of it, once;
- a scatter into an aliased parameter costs its update;
- an intermediate too large to stay on the chip costs a write and a read: nothing is fused,
  except that four-bit weights are unpacked a tile at a time, on their way into a product.
The upper bound also makes every gather and dynamic slice a copy: a write and a read more. It
counts the unpacking's intermediates too.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from neuron_mixtral.compile import hlo, rules
from neuron_mixtral.compile.hlo import Message
from neuron_mixtral.core.graph import Graph
from neuron_mixtral.core.hardware import RING_BYTES_PER_SECOND, VECTOR_SHARE, Chip, Efficiency

# A third of a NeuronCore-v2's 24 MiB buffer, so that two operands and a result fit together.
ON_CHIP_BYTES = 8 * 2**20
INSTRUCTION_LIMIT = 5_000_000  # neuronx-cc's, for one graph
# For each four-bit weight: half of the five operations that split a byte, its zero and its scale.
UNPACKING_OPERATIONS = 4.5
# These change how values are addressed or read, and store nothing.
_VIEWS = {"reshape", "transpose", "broadcast", "convert", "get-tuple-element"}
_COPIES = {"gather", "dynamic-slice"}
_PARTS = _COPIES | {"slice"}
_READS = _PARTS | {"parameter"}


@dataclass(frozen=True)
class Cost:
    memory_bytes: int
    memory_bytes_at_most: int
    operations: int
    all_reduces: int
    collective_bytes: int
    host_bytes: int


class Product(NamedTuple):
    """So many products of an [m, k] matrix and a [k, n] one, with m <= n."""

    batch: int
    m: int
    k: int
    n: int
    stored_bytes: int  # of the operands that are weights or cache
    is_converted: bool  # whether those are stored in another type than they are multiplied in
    unpacked: int  # how many of their values are stored in four bits

    @staticmethod
    def of(
        batch: int,
        m: int,
        k: int,
        n: int,
        stored_bytes: int = 0,
        is_converted: bool = False,
        unpacked: int = 0,
    ) -> "Product":
        return Product(batch, min(m, n), k, max(m, n), stored_bytes, is_converted, unpacked)

    def seconds(self, rate: float, bandwidth: float) -> float:
        """The longest of its arithmetic, reading and unpacking, which have an engine each."""
        unpacking = self.unpacked * UNPACKING_OPERATIONS / VECTOR_SHARE
        return max(max(self.operations, unpacking) / rate, self.stored_bytes / bandwidth)

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n

    @property
    def instructions(self) -> int:
        """A rough count. The tensor engine loads a tile of 128 x 128, then multiplies it by up to
        512 columns. Each tile of results is moved out and worked on, and stored operands are
        fetched, converted and unpacked in pieces of the same size."""
        results = min(
            math.ceil(a / 128) * math.ceil(b / 512) for a, b in ((self.m, self.n), (self.n, self.m))
        )
        fetched = math.ceil(self.stored_bytes / (2 * 128 * 512)) * (4 if self.is_converted else 1)
        fetched += math.ceil(self.unpacked * UNPACKING_OPERATIONS / (128 * 512))
        return self.batch * results * (2 * math.ceil(self.k / 128) + 2) + fetched


class Collective(NamedTuple):
    opcode: str
    nbytes: int  # of its result
    ranks: int

    @property
    def ring_bytes(self) -> float:
        """What each rank sends. A sum goes round the ring twice."""
        return self.nbytes * (self.ranks - 1) / self.ranks * (1 + (self.opcode == "all-reduce"))


class Work(NamedTuple):
    """What a step's price counts. Elementwise work on activations is free."""

    products: Counter[Product]
    collectives: Counter[Collective]

    @property
    def instructions(self) -> int:
        return sum(product.instructions * count for product, count in self.products.items())

    def floor(self, chip: Chip) -> float:
        """The least seconds that it can take."""
        return self.seconds(chip, Efficiency())

    def expected(self, chip: Chip) -> float:
        return self.seconds(chip, chip.efficiency)

    def seconds(self, chip: Chip, reached: Efficiency) -> float:
        rate, bandwidth = chip.operations * reached.arithmetic, chip.bandwidth * reached.memory
        total, ring = reached.step_seconds, RING_BYTES_PER_SECOND * reached.ring
        for product, count in self.products.items():
            total += count * product.seconds(rate, bandwidth)
        for each, count in self.collectives.items():
            total += count * (reached.collective_seconds + each.ring_bytes / ring)
        return total


def graph_work(graph: Graph, stored: Collection[str]) -> Work:
    """`stored` names the inputs that are weights or cache."""
    entry = hlo.entry(hlo.parse(graph.hlo.read_bytes()))
    instructions, work = hlo.by_id(entry.instructions), Work(Counter(), Counter())

    def item_bytes(value: Message) -> int:
        """The size of an element as stored, or 0 for an activation."""
        while value.opcode in _VIEWS | _PARTS | {"concatenate"}:
            value = instructions[value.operand_ids[0]]
        if value.opcode != "parameter" or graph.inputs[value.parameter_number] not in stored:
            return 0
        return hlo.nbytes(value.shape) // hlo.elements(value.shape)

    for each in entry.instructions:
        if each.opcode == "dot":
            operands = [instructions[id_] for id_ in each.operand_ids]
            read = sum(hlo.elements(operand.shape) * item_bytes(operand) for operand in operands)
            left, axes = operands[0].shape, each.dot_dimensions
            batch, k = (
                math.prod(left.dimensions[a] for a in of)
                for of in (axes.lhs_batch, axes.lhs_contracting)
            )
            m, n = (hlo.elements(operand.shape) // (batch * k) for operand in operands)
            unpacked = 0
            for operand in operands:
                if steps := _unpacking(operand, instructions):
                    read += sum(hlo.nbytes(step.shape) for step in steps if step.opcode in _READS)
                    unpacked += hlo.elements(operand.shape)
            is_converted = 1 in map(item_bytes, operands)
            work.products[Product.of(batch, m, k, n, read, is_converted, unpacked)] += 1
        elif each.opcode in rules.COLLECTIVES:
            ranks = len(each.replica_groups[0].replica_ids)
            work.collectives[Collective(each.opcode, hlo.nbytes(each.shape), ranks)] += 1
    return work


def _unpacking(operand: Message, instructions: dict[int, Message]) -> list[Message]:
    """The instructions from stored bytes to a product's operand, if they split those bytes."""
    found, pending = {}, [operand]
    while pending:
        value = pending.pop()
        if value.id in found:
            continue
        found[value.id] = value
        if value.opcode in _VIEWS | rules.ELEMENTWISE | {"concatenate"}:
            pending += (instructions[id_] for id_ in value.operand_ids)
        elif value.opcode not in _READS | {"constant"}:
            return []
    return [*found.values()] if any(v.shape.element_type == hlo.U8 for v in found.values()) else []


def graph_cost(graph: Graph, transferred: Collection[str]) -> Cost:
    """`transferred` names the inputs and outputs that cross to or from the host at every step."""
    entry = hlo.entry(hlo.parse(graph.hlo.read_bytes()))
    instructions = hlo.by_id(entry.instructions)
    shapes = [p.shape for p in hlo.parameters(entry)] + list(hlo.root(entry).shape.tuple_shapes)
    named = zip([*graph.inputs, *graph.outputs], shapes, strict=True)
    collectives = [i for i in entry.instructions if i.opcode in rules.COLLECTIVES]
    copies = sum(hlo.nbytes(i.shape) for i in entry.instructions if i.opcode in _COPIES)
    memory, stored_copies, fused = _Memory(entry).total()
    return Cost(
        memory_bytes=memory,
        memory_bytes_at_most=memory + 2 * (copies - stored_copies + fused),
        operations=sum(_operations(i, instructions) for i in entry.instructions),
        all_reduces=sum(i.opcode == "all-reduce" for i in collectives),
        collective_bytes=sum(hlo.nbytes(i.shape) for i in collectives),
        host_bytes=sum(hlo.nbytes(shape) for name, shape in named if name in transferred),
    )


def _operations(instruction: Message, instructions: dict[int, Message]) -> int:
    count = hlo.elements(instruction.shape)
    if instruction.opcode in ("dot", "reduce"):
        first = instructions[instruction.operand_ids[0]].shape
        if instruction.opcode == "reduce":
            return hlo.elements(first) - count
        axes = instruction.dot_dimensions.lhs_contracting
        return 2 * count * math.prod(first.dimensions[axis] for axis in axes)
    return count if instruction.opcode in rules.ELEMENTWISE else 0


class _Memory:
    def __init__(self, entry: Message) -> None:
        self._entry = entry
        self._users: dict[int, list[Message]] = defaultdict(list)
        for instruction in entry.instructions:
            for operand in instruction.operand_ids:
                self._users[operand].append(instruction)
        self._sizes = {i.id: hlo.nbytes(i.shape) for i in entry.instructions}
        self._in_place: set[int] = set()  # results that are a parameter's own memory
        instructions = hlo.by_id(entry.instructions)
        operands = (id_ for i in entry.instructions if i.opcode == "dot" for id_ in i.operand_ids)
        self._unpacking = {
            step.id for id_ in operands for step in _unpacking(instructions[id_], instructions)
        }

    def total(self) -> tuple[int, int, int]:
        """All the bytes, the size of the gathers that were counted as intermediates, and that of
        the unpacking's intermediates, which were not."""
        total = sum(map(self._parameter, hlo.parameters(self._entry)))
        free = _VIEWS | {"parameter", "tuple", "slice"}
        stored = [
            i
            for i in self._entry.instructions
            if self._sizes[i.id] > ON_CHIP_BYTES
            and i.opcode not in free
            and i.id not in self._in_place
        ]
        fused = sum(self._sizes[i.id] for i in stored if i.id in self._unpacking)
        total += 2 * (sum(self._sizes[i.id] for i in stored) - fused)
        return total, sum(self._sizes[i.id] for i in stored if i.opcode in _COPIES), fused

    def _parameter(self, parameter: Message) -> int:
        parts = updates = 0
        is_read_whole = False
        for source, user in self._uses(parameter, _VIEWS):
            is_table = user.operand_ids[0] == source.id
            if is_table and user.opcode == "scatter" and self._is_output(user):
                updates += self._sizes[user.operand_ids[2]]
                self._in_place.add(user.id)
            elif is_table and user.opcode in _PARTS and self._feeds_products(user):
                parts += self._sizes[user.id]
                self._in_place.add(user.id)
            else:
                is_read_whole = True
        return updates + parts + is_read_whole * self._sizes[parameter.id]

    def _is_output(self, instruction: Message) -> bool:
        return [user.id for user in self._users[instruction.id]] == [self._entry.root_id]

    def _feeds_products(self, part: Message) -> bool:
        # Joined slices are still read one by one. Their join counts as an intermediate.
        uses = self._uses(part, _VIEWS | {"slice", "concatenate"})
        return part.id in self._unpacking or all(user.opcode == "dot" for _, user in uses)

    def _uses(self, value: Message, through: set[str]) -> list[tuple[Message, Message]]:
        """What consumes `value`, looking past some opcodes: each user, with its own operand."""
        return [
            use
            for user in self._users[value.id]
            for use in (self._uses(user, through) if user.opcode in through else [(value, user)])
        ]
