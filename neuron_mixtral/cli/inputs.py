"""Reads `generate --input`: a prompt on each line, as plain text or as JSON Lines."""

import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from neuron_mixtral.core.sampling_params import SamplingParams, with_keywords
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text.lines import decode, numbered_lines
from neuron_mixtral.text.tools import offer
from neuron_mixtral.text.tools.offer import Tools

# Signs of JSON Lines that survive a typing error: an object's opening, or one of our keys.
_QUOTE = "[\"'\u2018\u2019\u201c\u201d]"
_OPENS_OBJECT = re.compile(rf"[\s\[]*\{{\s*({_QUOTE}|\w+{_QUOTE}?\s*:|\}}?\s*$)")
_HAS_KEY = re.compile(rf"\W{{0,8}}(prompt|messages){_QUOTE}\s*:")


class Job(NamedTuple):
    origin: str  # for messages
    prompt: Any  # a text, a list of ids, or a list of messages
    is_chat: bool
    params: SamplingParams
    tools: Tools | None


class Defaults(NamedTuple):
    """What the flags say, for a line that does not."""

    chat: bool
    params: SamplingParams
    tool_settings: dict[str, Any]  # the arguments of `read_tools`
    tools: Tools | None  # what it makes of them


def prompt_job(origin: str, prompt: Any, given: Defaults) -> Job:
    prompt = [{"role": "user", "content": prompt}] if given.chat else prompt
    return Job(origin, prompt, given.chat, given.params, given.tools)


def read_json(flag: str, value: str) -> Any:
    """A flag's value: JSON, or the name of a file of it."""
    origin = flag
    if not value.lstrip().startswith(("{", "[")):
        origin = f"{flag} {value}"
        try:
            value = decode(Path(value).read_bytes(), origin)
        except OSError as fault:
            raise RequestError(f"cannot read {origin}: {fault.strerror}") from None
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as fault:
        raise RequestError(f"{origin} is not valid JSON: {fault}") from None


def read_jobs(path: Path, given: Defaults) -> list[Job]:
    name = "standard input" if str(path) == "-" else str(path)
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as fault:
        raise RequestError(f"cannot read {name}: {fault.strerror}") from None
    lines = numbered_lines(data, name)
    if not lines:
        raise RequestError(f"{name} has no prompts")
    suffix, texts = path.suffix.lower(), [line for _, line in lines]
    is_named_json = suffix in (".jsonl", ".ndjson", ".json")
    looks_like_json = _OPENS_OBJECT.match(texts[0]) or any(map(_HAS_KEY.match, texts))
    read = _json_job if is_named_json or (looks_like_json and suffix != ".txt") else prompt_job
    try:
        return [read(f"{name}, line {number}", line, given) for number, line in lines]
    except RequestError as fault:
        if is_named_json:
            raise
        raise RequestError(
            f"{fault}. It looks like JSON Lines; a file named *.txt is read as plain prompts."
        ) from None


def _json_job(origin: str, line: str, given: Defaults) -> Job:
    """A line is a string, or an object with `prompt` or `messages` and any settings."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as fault:
        raise RequestError(
            f"{origin} is not one JSON value: {getattr(fault, 'msg', fault)}"
        ) from None
    if isinstance(record, str):
        record = {"prompt": record}
    elif isinstance(record, dict):  # a table's empty cells are written as null
        record = {key: value for key, value in record.items() if value is not None}
    if not isinstance(record, dict) or ("prompt" in record) == ("messages" in record):
        raise RequestError(f'{origin} must be an object with either "prompt" or "messages"')
    settings = {k: v for k, v in record.items() if k not in ("prompt", "messages")}
    own = {key: settings.pop(key) for key in offer.KEYWORDS if key in settings}
    try:
        tools = offer.read_tools(**given.tool_settings | own) if own else given.tools
        given = given._replace(params=with_keywords(given.params, settings), tools=tools)
    except RequestError as fault:
        raise RequestError(f"{origin}: {fault}") from None
    if "messages" in record:
        return Job(origin, record["messages"], True, given.params, tools)
    return prompt_job(origin, record["prompt"], given)
