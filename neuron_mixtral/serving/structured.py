"""The ways in which OpenAI, TGI and vLLM ask for a schema or a regex."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from neuron_mixtral.core import schemas, validation
from neuron_mixtral.errors import RequestError
from neuron_mixtral.serving.body import Fields

Settings = dict[str, Any]  # `json_schema` or `regex` for `SamplingParams`, or neither


def read_structure(fields: Fields) -> Settings:
    """Every dialect takes every spelling, but only one at a time."""
    fields.ignore("guided_decoding_backend")
    found = _read_each(fields, _SPELLINGS)
    if len(found) > 1:
        raise RequestError(f"{' and '.join(found)} cannot be combined")
    return next(iter(found.values()), {})


def _read_each(
    fields: Fields, readers: Mapping[str, Callable[[str, Any], Settings]]
) -> dict[str, Settings]:
    given = {name: value for name in readers if (value := fields.take(name)) is not None}
    return {name: found for name, value in given.items() if (found := readers[name](name, value))}


def _schema(name: str, value: Any) -> Settings:
    return {"json_schema": schemas.checked_schema(name, value)}


def _regex(name: str, value: Any) -> Settings:
    return {"regex": schemas.checked_regex(name, value)}


def _choice(name: str, value: Any) -> Settings:
    if not isinstance(value, list) or not value:
        raise RequestError(f"{name} must be a list of strings, not {validation.brief(value)}")
    texts = (validation.text(RequestError, f"an item of {name}", item) for item in value)
    escaped = (re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in texts)
    return _regex(name, f"({'|'.join(escaped)})")


def _any_object(name: str, value: Any) -> Settings:
    is_on = validation.boolean(RequestError, name, value)
    return {"json_schema": {"type": "object"}} if is_on else {}


def _typed(name: str, value: Any) -> Settings:
    """OpenAI's {type, json_schema: {name, schema}}, or TGI's {type, value}."""
    fields = Fields(name, value)
    kinds = "text", "json", "json_object", "json_schema", "regex"
    kind = validation.choice(RequestError, f"the type of {name}", fields.take("type"), kinds)
    found = {}
    if kind == "json_schema":
        named = Fields(f"json_schema in {name}", fields.take("json_schema") or fields.take("value"))
        named.ignore("name", "description", "strict")  # every schema is enforced
        found = _schema(f"the schema in {name}", named.take("schema"))
        named.finish()
    elif kind == "regex":
        found = _regex(f"the value of {name}", fields.take("value"))
    elif kind != "text":
        default = {"type": "object"} if kind == "json_object" else None
        found = _schema(f"the value of {name}", fields.take("value", default))
    fields.finish()
    return found


def _structured_outputs(name: str, value: Any) -> Settings:
    fields = Fields(name, value)
    readers = {"json": _schema, "regex": _regex, "choice": _choice, "json_object": _any_object}
    found = _read_each(fields, readers)
    fields.ignore("disable_fallback")
    fields.only(disable_any_whitespace=(False,), disable_additional_properties=(False,))
    fields.finish()
    if len(found) != 1:
        raise RequestError(f"{name} takes exactly one of {', '.join(readers)}")
    return next(iter(found.values()))


_SPELLINGS = {
    "response_format": _typed,
    "grammar": _typed,
    "structured_outputs": _structured_outputs,
    "guided_json": _schema,
    "guided_regex": _regex,
    "guided_choice": _choice,
    "json_schema": _schema,
    "regex": _regex,
}
