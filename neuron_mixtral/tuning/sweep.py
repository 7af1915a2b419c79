"""Tries each form at each degree, and keeps the profile on disk up to date."""

import itertools
import logging
import secrets
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from neuron_mixtral.backends.memory import require_memory
from neuron_mixtral.backends.neuron import device as neuron
from neuron_mixtral.backends.weights import stream_shards
from neuron_mixtral.compile.cache import Cache
from neuron_mixtral.compile.neuronx_cc import Compiler
from neuron_mixtral.core.files import PARTIAL, PathLike
from neuron_mixtral.core.options import Options
from neuron_mixtral.errors import BackendError, SettingsError
from neuron_mixtral.loading.loader import torch_runner
from neuron_mixtral.loading.source import resolve
from neuron_mixtral.model.sharding import Layout
from neuron_mixtral.planning.brief import Brief
from neuron_mixtral.planning.fit import fit
from neuron_mixtral.planning.memory import Footprint, fit_to, least_cache
from neuron_mixtral.planning.profile import Form, Profile, Trial, shape_of
from neuron_mixtral.planning.traffic import CHAT, from_means
from neuron_mixtral.tuning import workload
from neuron_mixtral.tuning.trial import Result, in_child, try_form

log = logging.getLogger(__name__)

LAYERS = 2
_ROWS, _LENGTH = 32, 2048  # of a trial's largest batch, unless they are given


class Sweep:
    def __init__(self, path: PathLike, options: Options, output: Path, timeout: float) -> None:
        source = resolve(path, options)
        self._layout, self._options = Layout(source.config, source.settings), options
        self._output, self._timeout = output, timeout
        self._flags_refusal: Result | None = None  # once seen, it holds for every graph
        if source.artifact:
            raise SettingsError(f"{path} is compiled already; tune its checkpoint instead")
        earlier = Profile.read(output) if output.exists() else None
        if earlier:
            earlier.require_shape(self._layout)
        self._host = in_child(timeout, neuron.this_host)
        if isinstance(self._host, Result):
            raise BackendError(f"the Neuron runtime did not start: {self._host.detail}")
        chip = self._host.chip
        version = Compiler.find(chip).version
        self.profile = earlier or Profile(chip.target, version, shape_of(self._layout))
        self.profile.require_target(chip.target)
        self.profile.require_compiler(version)

    def run(self, report: Callable[[Trial], None]) -> Profile:
        """Trials that the file already has are reported, and not run again."""
        degrees = self._degrees()
        self._save(is_complete=False)
        choices = list(itertools.product(("routed", "all"), ("small", "whole")))
        for number, degree in enumerate(degrees, 1):
            log.info("Degree %d, %d of %d", degree, number, len(degrees))
            tried: dict[Form, Trial] = {}
            for experts, pages in choices:
                for flags in ("internal", "public"):
                    form = Form(flags, experts, pages)  # type: ignore[arg-type]
                    report(tried.setdefault(form, self._trial(degree, form)))
                    if tried[form].outcome == "passed":
                        break
            # The flags are compared once, on the best graphs.
            if (best := self.profile.best(degree)) and (
                form := replace(best.form, flags="public")
            ) not in tried:
                report(self._trial(degree, form))
        self._save(is_complete=True)
        return self.profile

    def _degrees(self) -> list[int]:
        """Those at which the whole model fits."""
        config, given = self._layout.config, self._options.tp_degree
        least = least_cache(config, self._layout.settings)
        fit_to(self._host, config, least, given, keeps_cache=False)
        return [
            degree
            for degree in self._host.degrees
            if given in (None, degree)
            and Footprint(self._host, Layout(config, replace(least, tp_degree=degree))).fits
        ]

    def _trial(self, degree: int, form: Form) -> Trial:
        for trial in self.profile.trials:
            if (trial.tp_degree, trial.form) == (degree, form):
                return trial
        if form.flags == "internal" and self._flags_refusal:
            result = self._flags_refusal
        else:
            log.info("Trying %s", form)
            layout, cache = self._small(degree, form), Cache(self._options.cache_dir)
            result = in_child(
                self._timeout, try_form, self._host, layout, form.flags, self._expected, cache
            )
            if result.is_about_flags and form.flags == "internal":
                self._flags_refusal = result
        trial = (
            self._measured(degree, form, result)
            if result.timed
            else Trial(degree, form, *result[:2])
        )
        self.profile = replace(self.profile, trials=(*self.profile.trials, trial))
        self._save(is_complete=False)
        return trial

    def _small(self, degree: int, form: Form) -> Layout:
        """A few layers at the model's real widths."""
        config, settings = self._layout.config, self._layout.settings
        length = min(settings.positions, _LENGTH)
        rows = settings.max_running if self._options.batch_size else _ROWS
        settings = replace(
            settings,
            batch_size=tuple(sorted({1, rows})),
            max_length=(length,),
            tp_degree=degree,
            experts=form.experts,
            page_size=length if form.pages == "whole" else min(settings.page_size, length),
        )
        small = replace(config, layers=min(config.layers, LAYERS))
        return Layout(small, settings.with_full_cache(config.sliding_window))

    @cached_property
    def _expected(self) -> workload.Logits:
        log.info("Computing the CPU's answers")
        layout, cpu = self._small(1, Form()), torch.device("cpu")
        require_memory(layout, cpu)
        shards = stream_shards(layout, workload.random_weights(layout))
        with closing(torch_runner(layout, shards, cpu)) as runner:
            found = workload.answers(layout, runner, None, layout.settings.max_running)
            return {answer.key: answer.logits for answer in found}

    def _measured(self, degree: int, form: Form, result: Result) -> Trial:
        """Forms are ranked by the whole model on chat traffic, since pages change how many rows
        run as well as how long a step takes."""
        timed, chip = result.timed or {}, self._host.chip
        reached = fit(
            [([work], seconds) for work, seconds in timed.values()], chip, chip.efficiency
        )
        seconds = {name: taken for name, (_, taken) in timed.items()}
        trial = Trial(degree, form, "passed", result.detail, seconds, reached._asdict())
        traffic = from_means(*CHAT, self._layout.settings.positions)
        given = {
            k: v
            for k, v in self._options.given().items()
            if k != "page_size" or form.pages == "small"
        }
        design = Brief(self._layout, given, traffic).as_tried(self._host, degree, trial)
        mean = sum(each.new_tokens for each in traffic) / len(traffic)
        return replace(trial, tokens_per_second=design.capacity(traffic) * mean)

    def _save(self, is_complete: bool) -> None:
        self.profile = replace(self.profile, is_complete=is_complete)
        partial = self._output.with_name(f".{self._output.name}{PARTIAL}{secrets.token_hex(4)}")
        try:
            partial.write_bytes(self.profile.to_json())
            partial.replace(self._output)
        except OSError as fault:
            raise SettingsError(f"cannot write {self._output}: {fault.strerror}") from None
        finally:
            partial.unlink(missing_ok=True)
