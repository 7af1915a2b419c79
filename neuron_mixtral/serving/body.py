"""Reading request bodies: bounded JSON, and objects in which every field must be accounted for."""

import json
from collections.abc import Callable
from typing import Any

from neuron_mixtral.core import validation
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.errors import RequestError

MAX_DEPTH = 32
# These cost the engine's thread time at every token, so one client could slow all the others.
MAX_STOPS, MAX_STOP_LENGTH, MAX_ALTERNATIVES = 32, 1024, 20


def parse_object(data: bytes | str) -> dict[str, Any]:
    too_deep = RequestError(f"the body is nested more than {MAX_DEPTH} levels deep")
    try:
        body = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as fault:
        raise RequestError(f"the body is not valid JSON: {fault}") from None
    if not isinstance(body, dict):
        raise RequestError(f"the body must be a JSON object, not {validation.brief(body)}")
    level: list[Any] = [body]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise too_deep
    return body


class Fields:
    """A JSON object's fields, taken one by one. Null counts as absent."""

    def __init__(self, name: str, value: Any) -> None:
        if value is not None and not isinstance(value, dict):
            raise RequestError(f"{name} must be an object, not {validation.brief(value)}")
        self._left = {key: item for key, item in (value or {}).items() if item is not None}

    def take(self, name: str, default: Any = None) -> Any:
        return self._left.pop(name, default)

    def checked(self, name: str, default: Any, rule: Callable[..., Any], *bounds: Any) -> Any:
        if name not in self._left:
            return default
        return rule(RequestError, name, self._left.pop(name), *bounds)

    def flag(self, name: str, default: bool = False) -> bool:
        return self.checked(name, default, validation.boolean)

    def count(self, name: str, default: int | None, *bounds: int) -> Any:
        return self.checked(name, default, validation.integer, *bounds)

    def ignore(self, *names: str) -> None:
        """For fields that cannot change an answer."""
        for name in names:
            self._left.pop(name, None)

    def only(self, **harmless: tuple[Any, ...]) -> None:
        """For features that we lack: each may be present with a value that turns it off."""
        for name, values in harmless.items():
            if name in self._left and (value := self._left.pop(name)) not in values:
                raise RequestError(f"{name} = {validation.brief(value)} is not supported")

    def sampling(self) -> dict[str, Any]:
        """The `SamplingParams` fields that every dialect spells alike, or nearly."""
        same = "temperature", "top_p", "min_p", "seed", "logit_bias", "stop_token_ids"
        penalties = "repetition_penalty", "presence_penalty", "frequency_penalty"
        found = {name: self.take(name) for name in (*same, *penalties) if name in self._left}
        found["top_k"] = max(0, self.count("top_k", 0, -1))
        found["ignore_eos"] = self.flag("ignore_eos") | self.flag("ignore_eos_token")
        found["min_new_tokens"] = max(self.count(n, 0, 0) for n in ("min_tokens", "min_new_tokens"))
        given = (SamplingParams(stop=self.take(name, ())) for name in ("stop", "stop_sequences"))
        found["stop"] = stops = [stop for params in given for stop in params.stop]
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise RequestError(f"stop takes up to {MAX_STOPS} strings of {MAX_STOP_LENGTH} letters")
        self.only(skip_special_tokens=(True,), include_stop_str_in_output=(False,))
        return found

    def finish(self) -> None:
        if self._left:
            raise RequestError(f"{validation.brief(next(iter(self._left)))} is not supported")
