"""What a user asked to have planned. `plan`, `compile` and loading all get their designs here."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from neuron_mixtral.core.hardware import (
    CHIPS,
    DEFAULT_CHIP,
    Efficiency,
    Instance,
    whole_chip_family,
)
from neuron_mixtral.core.options import Options
from neuron_mixtral.errors import SettingsError
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.planning.memory import fit_to
from neuron_mixtral.planning.profile import Profile, Trial
from neuron_mixtral.planning.sizing import Design, design_for
from neuron_mixtral.planning.traffic import CHAT, Demand, Traffic, from_means

log = logging.getLogger(__name__)


def warn_of_idle_cores(instance: Instance, used: int) -> None:
    if instance.is_named and (idle := instance.cores - used):
        log.warning("%d of the %d cores of %s are left idle", idle, instance.cores, instance.name)


@dataclass(frozen=True)
class Brief:
    layout: Layout  # with defaults where nothing was given
    given: Mapping[str, Any]
    traffic: Traffic | None = None
    profile: Profile | None = None
    assumes_chat: bool = False  # on a named instance, where there is no traffic

    @staticmethod
    def of(layout: Layout, options: Options, demand: Demand | None = None) -> "Brief":
        """Only the commands have a `demand`, though it may be empty."""
        profile = None if options.profile is None else Profile.read(options.profile)
        if profile:
            profile.require_shape(layout)
            if not profile.degrees:
                raise SettingsError(f"no form passed in the profile {options.profile}")
            if not profile.is_complete:
                log.warning("`tune` did not finish %s; run it again to go on", options.profile)
        traffic = demand(layout.settings.positions) if demand else None
        return Brief(layout, options.given(), traffic, profile, demand is not None)

    def design(self, instance: Instance | None) -> Design:
        """At a degree that fits. If none does, the error says what would."""
        if instance is None and self.traffic is None and self.profile is None:
            return Design.of(self.layout, DEFAULT_CHIP)
        chip = CHIPS.get(self.profile.target, DEFAULT_CHIP) if self.profile else DEFAULT_CHIP
        instance = instance or whole_chip_family(chip)
        degree = self.given.get("tp_degree")
        if self.profile:
            self.profile.require_target(instance.chip.target)
            instance = self._with_tuned_degrees(instance, self.profile, degree)
        config, settings = self.layout.config, self.layout.settings
        if degree in (None, *instance.degrees):  # a pool is whole pages, so their size counts
            chosen = self.at(instance, degree or instance.degrees[-1]).layout.settings
            settings = replace(settings, page_size=chosen.page_size)
        degree = fit_to(instance, config, settings, degree, "cache_tokens" in self.given).tp_degree
        if degree in instance.chip.doubtful_degrees:
            log.warning(
                "AWS's Mixtral sample runs %d ranks on %s, but its other pages do not list that "
                "degree. Run `verify --tp-degree %d` first.",
                *(degree, instance.chip.target, degree),
            )
        design = self.at(instance, degree)
        self.require_sound(design)
        return design

    def require_sound(self, design: Design) -> None:
        if self.profile:
            self.profile.require_sound(design.layout.settings, design.flags)

    def at(self, instance: Instance, degree: int) -> Design:
        """Whether or not it fits."""
        return self.as_tried(instance, degree, self.profile.best(degree) if self.profile else None)

    def as_tried(self, instance: Instance, degree: int, trial: Trial | None) -> Design:
        """With a trial's form and speed, or with the fast forms and the published speed."""
        settings, given = replace(self.layout.settings, tp_degree=degree), {*self.given}
        traffic = self.traffic
        if traffic is None and self.assumes_chat and instance.is_named:
            traffic = from_means(*CHAT, settings.positions)
        if trial:
            settings = replace(settings, experts=trial.form.experts)
            if trial.form.pages == "whole" and "page_size" not in given:
                settings = replace(settings, page_size=settings.positions)
                given.add("page_size")
            chip = replace(instance.chip, efficiency=Efficiency(**trial.efficiency))
            instance = replace(instance, chip=chip)
        design = design_for(instance, Layout(self.layout.config, settings), given, traffic)
        return replace(design, flags=trial.form.flags) if trial else design

    @staticmethod
    def _with_tuned_degrees(instance: Instance, profile: Profile, degree: int | None) -> Instance:
        tuned = tuple(each for each in instance.degrees if each in profile.degrees)
        if not tuned or degree not in (None, *tuned):
            wanted = f"tp_degree {degree}" if degree else f"a degree of {instance.name}"
            passed = ", ".join(map(str, profile.degrees))
            raise SettingsError(
                f"in the profile, no form passed at {wanted}; those that have one: {passed}"
            )
        return replace(instance, chip=replace(instance.chip, degrees=tuned, doubtful_degrees=()))
