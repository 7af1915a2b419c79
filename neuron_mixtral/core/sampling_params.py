"""What a caller asks for: how to continue one prompt."""

import copy
import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from neuron_mixtral.core import schemas, validation
from neuron_mixtral.errors import RequestError

MAX_TOP_LOGPROBS = 1024


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue one prompt. Greedy, unless a setting asks for sampling."""

    max_new_tokens: int | None = 256  # None: until the model's max_length
    min_new_tokens: int = 0
    do_sample: bool | None = None  # None: sample if a temperature or a filter is set
    temperature: float | None = None  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0  # 0 keeps only the likeliest token
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    cache_salt: str | None = None  # requests share cached prompts only if theirs are equal
    typical_p: float = 1.0  # a filter, applied after top_k, top_p and min_p
    prompt_logprobs: bool = False
    json_schema: Any = None  # a mapping, JSON text or a pydantic model. See docs/tools.md
    regex: str | None = None  # the whole answer matches it
    adapter: str | None = None  # a name among the model's `adapters`

    def __post_init__(self) -> None:
        def check(name: str, rule: Callable[..., Any], *bounds: float) -> None:
            object.__setattr__(self, name, rule(RequestError, name, getattr(self, name), *bounds))

        if self.max_new_tokens is not None:
            check("max_new_tokens", validation.integer, 1)
        check("min_new_tokens", validation.integer, 0)
        if self.do_sample is not None:
            check("do_sample", validation.boolean)
        if self.temperature is not None:
            check("temperature", validation.number, 0, 1e6)
        check("top_k", validation.integer, 0)
        check("top_p", validation.number, 0, 1)
        check("min_p", validation.number, 0, 1)
        check("typical_p", validation.number, 0, 1)
        check("repetition_penalty", validation.number, 1e-3, 1e3)
        check("presence_penalty", validation.number, -2, 2)
        check("frequency_penalty", validation.number, -2, 2)
        if self.seed is not None:
            check("seed", validation.integer, -(2**63), 2**64 - 1)
        check("ignore_eos", validation.boolean)
        check("logprobs", validation.boolean)
        check("prompt_logprobs", validation.boolean)
        check("top_logprobs", validation.integer, 0, MAX_TOP_LOGPROBS)
        if self.adapter is not None:
            check("adapter", validation.text)
        if self.cache_salt is not None:
            check("cache_salt", validation.text)
        for name, rule in ("json_schema", schemas.checked_schema), ("regex", schemas.checked_regex):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, rule(name, value))
        object.__setattr__(self, "stop", _stop_strings(self.stop))
        object.__setattr__(self, "stop_token_ids", _stop_ids(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", _bias(self.logit_bias))

        if self.json_schema is not None and self.regex is not None:
            raise RequestError("json_schema and regex cannot be combined")
        if self.typical_p == 0:
            raise RequestError("typical_p must be above 0; 1 turns it off")
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            raise RequestError(
                f"min_new_tokens ({self.min_new_tokens}) is above "
                f"max_new_tokens ({self.max_new_tokens})"
            )
        if self.do_sample is False and (self._filters or self.temperature not in (None, 0, 1)):
            raise RequestError(
                "temperature, top_k, top_p, min_p and typical_p have no effect with "
                "do_sample=False; remove them, or remove do_sample"
            )

    @property
    def _filters(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0 or self.typical_p < 1


def sampling_temperature(params: SamplingParams) -> float:
    """The temperature that the settings amount to: 0 for greedy."""
    if params.do_sample is False or params.top_p == 0:
        return 0.0
    if params.temperature is not None:
        return params.temperature
    return 1.0 if params.do_sample or params._filters else 0.0


def for_choice(params: SamplingParams, index: int) -> SamplingParams:
    """The settings of one of several answers to a prompt, which a shared seed would make equal."""
    if params.seed is None or not index:
        return params
    own = copy.copy(params)  # `replace` would check every stop id and bias again
    object.__setattr__(own, "seed", (params.seed + index) % 2**64)
    return own


def with_keywords(params: SamplingParams, keywords: Mapping[str, Any]) -> SamplingParams:
    known = [f.name for f in fields(SamplingParams)]
    for name in keywords:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {near[0]}?" if near else f"the settings are {', '.join(known)}"
            raise RequestError(f"unknown sampling setting {name!r}; {hint}")
    return replace(params, **keywords) if keywords else params


def _listed(name: str, value: Any) -> Iterable[Any]:
    if value is not None and not isinstance(value, list | tuple | set | frozenset):
        raise RequestError(f"{name} must be a list, not {validation.brief(value)}")
    return value or ()


def _stop_strings(value: Any) -> tuple[str, ...]:
    given = [value] if isinstance(value, str) else _listed("stop", value)
    stops = tuple(validation.text(RequestError, "a stop string", stop) for stop in given)
    if "" in stops:
        raise RequestError("a stop string cannot be empty")
    return stops


def _stop_ids(value: Any) -> tuple[int, ...]:
    given = _listed("stop_token_ids", value)
    return tuple(validation.integer(RequestError, "a stop token id", id_, 0) for id_ in given)


def _bias(value: Any) -> dict[int, float] | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise RequestError(f"logit_bias must map ids to numbers, not {validation.brief(value)}")
    checked = {}
    for id_, bias in value.items():
        if isinstance(id_, str) and id_.isdecimal() and len(id_) < 12:  # JSON keys are strings
            id_ = int(id_)
        id_ = validation.integer(RequestError, "a logit_bias id", id_, 0)
        checked[id_] = validation.number(RequestError, "a logit_bias value", bias, -100, 100)
    return checked
