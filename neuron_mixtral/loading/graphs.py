"""From a design to its graphs, by plainer forms if the compiler refuses the fast ones."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from neuron_mixtral.backends.pick_program import pick_programs
from neuron_mixtral.backends.program import StepProgram
from neuron_mixtral.compile.cache import Cache
from neuron_mixtral.compile.cost import INSTRUCTION_LIMIT
from neuron_mixtral.compile.graphs import compile_all, lower_all
from neuron_mixtral.compile.neuronx_cc import Compiler, Refused
from neuron_mixtral.core.graph import Graph
from neuron_mixtral.core.step import Bucket
from neuron_mixtral.planning.price import expert_method
from neuron_mixtral.planning.sizing import Design

log = logging.getLogger(__name__)


class Built(NamedTuple):
    design: Design  # the one that was asked for, unless there are fallbacks
    graphs: dict[Bucket, Graph]
    compiler: Compiler | None
    fallbacks: tuple[dict[str, str], ...]
    picks: dict[int, Graph]  # by their rows; none if the compiler refused them


def lower(design: Design, cache: Cache) -> dict[Bucket, Graph]:
    """The step graphs."""
    return dict(zip(design.buckets, lower_all(_steps(design, False), cache), strict=True))


def _steps(design: Design, gives_logits: bool) -> list[StepProgram]:
    layout = design.layout
    return [
        StepProgram.of(layout, bucket, expert_method(layout, bucket.tokens), gives_logits)
        for bucket in design.buckets
    ]


def _lower(
    design: Design, cache: Cache, with_picks: bool
) -> tuple[dict[Bucket, Graph], dict[int, Graph]]:
    picks = pick_programs(design.layout) if with_picks else []
    graphs = iter(lower_all([*_steps(design, not with_picks), *picks], cache))
    return {b: next(graphs) for b in design.buckets}, {each.rows: next(graphs) for each in picks}


def _public_flags(design: Design, compiler: Compiler, _: Bucket) -> dict[str, Any] | None:
    return {"flags": "public"} if compiler.form == "internal" else None


def _all_experts(design: Design, _: Compiler, bucket: Bucket) -> dict[str, Any] | None:
    return None if expert_method(design.layout, bucket.tokens).kind == "all" else {"experts": "all"}


def _no_blocks(design: Design, _: Compiler, bucket: Bucket) -> dict[str, Any] | None:
    """Only experts in blocks gather. Chosen ones are sliced."""
    is_blocked = expert_method(design.layout, bucket.tokens).kind == "blocks"
    return {"experts": "all"} if is_blocked else None


def _whole_slots(design: Design, _: Compiler, __: Bucket) -> dict[str, Any] | None:
    settings = design.layout.settings
    return None if settings.whole_slots else {"page_size": settings.positions}


def _narrower(design: Design, _: Compiler, bucket: Bucket) -> dict[str, Any] | None:
    """Halve whichever lane has more tokens. The pages stay, so other graphs' NEFFs still serve."""
    settings = design.layout.settings
    kept = {"page_size": settings.page_size, "cache_tokens": settings.cache_tokens}
    if not bucket.decode.batch:  # it is for drafts
        others = {"batch_size": settings.batch_size, "chunk_size": settings.chunk_size}
        return {"speculate": settings.speculate // 2, **others, **kept}
    if bucket.prompt.width > max(1, bucket.decode.batch):
        return {"chunk_size": bucket.prompt.width // 2, "batch_size": settings.batch_size, **kept}
    if most := bucket.decode.batch // 2:
        sizes = (*(size for size in settings.batch_size if size < most), most)
        return {"batch_size": sizes, "chunk_size": settings.chunk_size, **kept}
    return None


def _instead_of_picks(design: Design, compiler: Compiler, cause: str) -> list[Any]:
    """Without pick graphs logits are read back, as in format 1, and there can be no drafts."""
    flags = _public_flags(design, compiler, Bucket()) if cause == "flag" else None
    return [flags, None if design.layout.settings.speculate else {"sampling": "host"}]


# Each gives the settings to change, or None if it has nothing left to offer that graph.
Remedy = Callable[[Design, Compiler, Bucket], dict[str, Any] | None]
# By `Refused.cause`, cheapest first.
REMEDIES: dict[str, tuple[Remedy, ...]] = {
    "flag": (_public_flags,),
    "size": (_narrower, _all_experts),
    "gather": (_no_blocks, _whole_slots, _all_experts),
    "index": (_all_experts, _whole_slots),
    "unknown": (_public_flags, _all_experts, _whole_slots),
}
NARROWING: dict[str, tuple[Remedy, ...]] = {"size": (_narrower,)}  # which keeps the form


def build(
    design: Design,
    cache: Cache,
    compiler: Compiler | None,
    jobs: int | None = None,
    remedies: dict[str, tuple[Remedy, ...]] = REMEDIES,
    with_picks: bool = True,
) -> Built:
    """Every bucket's HLO, and with a compiler its NEFF."""
    if compiler is None:
        graphs, picks = _lower(design, cache, with_picks)
        return Built(design, graphs, None, (), picks)
    if design.instructions > INSTRUCTION_LIMIT:
        log.warning(
            "The largest graph is estimated at %.1f million instructions, and the compiler's limit "
            "is %.0f million. A lower --chunk-size or a larger --page-size would shrink it.",
            *(design.instructions / 1e6, INSTRUCTION_LIMIT / 1e6),
        )
    fallbacks: list[dict[str, str]] = []
    while True:
        graphs, picks = _lower(design, cache, with_picks)
        try:
            # Picks come first, since doing without them changes every step graph.
            done = iter(compile_all([*picks.values(), *graphs.values()], compiler, cache, jobs))
            picks, graphs = {key: next(done) for key in picks}, {key: next(done) for key in graphs}
            return Built(design, graphs, compiler, (*fallbacks,), picks)
        except Refused as refusal:
            offers: Iterable[dict[str, Any] | None]
            if bucket := next((each for each in graphs if str(each) == refusal.graph), None):
                offers = (
                    each(design, compiler, bucket) for each in remedies.get(refusal.cause, ())
                )
            else:  # a pick graph
                offers = _instead_of_picks(design, compiler, refusal.cause) if remedies else ()
            if (changes := next(filter(None, offers), None)) is None:
                if not fallbacks:
                    raise
                tried = "; ".join(each["change"] for each in fallbacks)
                refusal.args = (f"{refusal}\nNo plainer form is left, after: {tried}",)
                raise
            name, value = next(iter(changes.items()))
            change = f"{name} {design.layout.settings.show(value)}"
            log.warning("%s\nTrying again with %s.", refusal, change)
            fallbacks.append({"graph": refusal.graph, "reason": refusal.reason, "change": change})
            if name == "flags":
                design, compiler = replace(design, flags=value), Compiler.find(design.chip, value)
            elif name == "sampling":
                with_picks = False
            else:
                design = design.changed(changes)
