"""Everything that `plan` reports of a source, as plain records. All of it is modelled."""

import logging
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from neuron_mixtral.backends import format1
from neuron_mixtral.compile.cache import Cache
from neuron_mixtral.core import hardware
from neuron_mixtral.core.hardware import Instance
from neuron_mixtral.core.options import Options
from neuron_mixtral.errors import ArtifactError, SettingsError
from neuron_mixtral.loading import artifact as artifacts
from neuron_mixtral.loading.graphs import lower
from neuron_mixtral.loading.source import Source
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.planning import fleet
from neuron_mixtral.planning.brief import Brief
from neuron_mixtral.planning.graph_costs import step_cost
from neuron_mixtral.planning.memory import Footprint, fit_to
from neuron_mixtral.planning.replay import Replay, percentile
from neuron_mixtral.planning.sizing import Design
from neuron_mixtral.planning.traffic import Demand

log = logging.getLogger(__name__)
Record = dict[str, Any]
SIZES = "weights", "padding", "adapters", "cache", "headroom"


class Survey:
    def __init__(
        self,
        source: Source,
        options: Options,
        demand: Demand,
        chosen: Instance | None,
        goal: fleet.Goal | None,
    ) -> None:
        self.brief = Brief.of(Layout(source.config, source.settings), options, demand)
        self.chosen, self.goal = chosen, goal
        self._artifact, self._options = source.artifact, options
        if goal and not self.brief.traffic:
            raise SettingsError(
                "--rate needs traffic: --prompt-tokens and --new-tokens, or --trace"
            )
        if self._artifact and self.brief.profile:
            raise SettingsError("a profile chooses the graphs to compile, and these are compiled")
        if self._artifact and self._artifact.format_version == 1 and self.brief.traffic:
            raise ArtifactError("traffic cannot be planned for format 1; plan its checkpoint")
        # Chat traffic is assumed for an instance that the user named, not for the whole list.
        self.brief = replace(self.brief, assumes_chat=chosen is not None)

    @cached_property
    def design(self) -> Design:
        """What `compile` would make, or has made."""
        if not self._artifact:
            return self.brief.design(self.chosen)
        layout = self.brief.layout
        if self.chosen:
            fit_to(self.chosen, layout.config, layout.settings, layout.ranks)
        target = self._artifact.target
        chip = hardware.CHIPS[target] if target else hardware.DEFAULT_CHIP
        return self._compiled(self.chosen.chip if self.chosen else chip)

    def records(self) -> list[Record]:
        """One for each instance and degree."""
        offers = {(o.instance, o.design.layout): o for o in self.offers} if self.goal else {}
        records = []
        for instance, design in self._designs(self.brief):
            footprint, traffic = Footprint(instance, design.layout), self.brief.traffic
            record = {
                "instance": instance.name,
                "tp_degree": design.layout.ranks,
                **{f"{name}_bytes": getattr(footprint, name) for name in SIZES},
                "fits": footprint.fits,
                "ceiling_tokens_per_second": footprint.ceiling,
                "settings": asdict(design.layout.settings),
            }
            if traffic and not footprint.fits:
                record["traffic"] = None
            elif traffic and self.goal:
                offer = offers.get((instance, design.layout))
                offer = offer or fleet.offer(self.goal, instance, design, traffic)
                rate = self.goal.rate / (offer.instances * offer.replicas)
                # A trace is run whole, but means need no more than the sample that sized the fleet.
                run = offer.run if self._is_sampled else design.replay(traffic, rate)
                record["traffic"] = traffic_record(design, run) | {"rate": rate}
            elif traffic:
                record["traffic"] = traffic_record(design, design.replay(traffic))
            records.append(record)
        if not records and not self.chosen:
            raise SettingsError(f"no instance offers tp_degree {self._degree}")
        return records

    @cached_property
    def offers(self) -> list[fleet.Offer]:
        """Every instance, degree and precision that fits, best first."""
        goal, brief = self.goal, self.brief
        assert goal and brief.traffic
        briefs = [brief]
        if not (self._artifact or brief.profile or brief.layout.settings.quantize):
            int8 = replace(brief.layout.settings, quantize="int8")
            briefs.append(replace(brief, layout=Layout(brief.layout.config, int8)))
        found = [
            fleet.offer(goal, instance, design, brief.traffic)
            for each in briefs
            for instance, design in self._designs(each)
            if instance.is_named and Footprint(instance, design.layout).fits
        ]
        return sorted(found, key=fleet.Offer.rank)

    def graph_records(self) -> list[Record]:
        """Counted from the real HLO."""
        design, artifact = self.design, self._artifact
        layout, records = design.layout, []
        if artifact:
            artifacts.verify_files(artifact)
        graphs = artifact.graphs if artifact else lower(design, Cache(self._options.cache_dir))
        for bucket, graph in graphs.items():
            cells = bucket.decode.context + bucket.prompt.context
            if artifact and artifact.format_version == 1:
                cells = format1.cells_read(bucket)
            step = step_cost(layout, bucket, graph, cells)
            records.append(
                {
                    "name": str(bucket),
                    **bucket.record(),
                    **asdict(step.cost),
                    "needed_bytes": step.needed_bytes,
                    "needed_operations": step.needed_operations,
                    "instructions": step.work.instructions,
                    "seconds": step.work.floor(design.chip),
                    "expected_seconds": step.work.expected(design.chip),
                }
            )
        return records

    @property
    def _is_sampled(self) -> bool:
        return bool(self.brief.traffic and self.brief.traffic.is_from_means)

    @property
    def _degree(self) -> int | None:
        return self.brief.layout.ranks if self._artifact else self._options.tp_degree

    def _compiled(self, chip: hardware.Chip) -> Design:
        assert self._artifact
        layout, cap = self.brief.layout, self.brief.given.get("batch_size")
        settings = replace(layout.settings, batch_size=cap or layout.settings.batch_size)
        return Design(Layout(layout.config, settings), tuple(self._artifact.graphs), chip)

    def _designs(self, brief: Brief) -> list[tuple[Instance, Design]]:
        chosen, profile, found = self.chosen, brief.profile, []
        instances = [
            *hardware.INSTANCES.values(),
            hardware.whole_chip_family(hardware.CHIPS["trn3"]),
        ]
        if chosen and self.goal and not chosen.is_named:  # a fleet is rented by the instance
            instances = [each for each in instances if each.chip == chosen.chip]
        elif chosen:
            instances = [chosen]
        if profile and chosen:
            profile.require_target(chosen.chip.target)
        for instance in instances:
            for degree in instance.degrees:
                is_tuned = not profile or (
                    profile.target == instance.chip.target and profile.best(degree)
                )
                if self._degree in (None, degree) and is_tuned:
                    design = (
                        self._compiled(instance.chip)
                        if self._artifact
                        else brief.at(instance, degree)
                    )
                    found.append((instance, design))
        return found


def traffic_record(design: Design, run: Replay) -> Record:
    """For one replica."""
    record: Record = {
        "steps": {str(bucket): run.steps[bucket] for bucket in design.buckets},
        "new_tokens": run.new_tokens,
        "preemptions": run.preemptions,
        "ceiling_tokens_per_second": run.tokens_per_second(design.floors),
        "expected_tokens_per_second": run.tokens_per_second(design.expected),
    }
    for name, seconds in ("first_token", run.first_token), ("token", run.between_tokens):
        record[f"expected_{name}_ms"] = percentile(seconds, 50) * 1e3
        record[f"expected_{name}_p99_ms"] = percentile(seconds, 99) * 1e3
    return record
