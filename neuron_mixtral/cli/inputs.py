"""Reads `generate --input`: a prompt on each line, as plain text or as JSON Lines."""

import json
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from neuron_mixtral.core.sampling_params import SamplingParams, with_keywords
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text.lines import numbered_lines

# Signs of JSON Lines that survive a typing error: an object's opening, or one of our keys.
_QUOTE = "[\"'\u2018\u2019\u201c\u201d]"
_OPENS_OBJECT = re.compile(rf"[\s\[]*\{{\s*({_QUOTE}|\w+{_QUOTE}?\s*:|\}}?\s*$)")
_HAS_KEY = re.compile(rf"\W{{0,8}}(prompt|messages){_QUOTE}\s*:")


class Job(NamedTuple):
    origin: str  # for messages
    prompt: Any  # a text, a list of ids, or a list of messages
    is_chat: bool
    params: SamplingParams


def prompt_job(origin: str, prompt: Any, chat: bool, params: SamplingParams) -> Job:
    return Job(origin, [{"role": "user", "content": prompt}] if chat else prompt, chat, params)


def read_jobs(path: Path, chat: bool, params: SamplingParams) -> list[Job]:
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
        return [read(f"{name}, line {number}", line, chat, params) for number, line in lines]
    except RequestError as fault:
        if is_named_json:
            raise
        raise RequestError(
            f"{fault}. It looks like JSON Lines; a file named *.txt is read as plain prompts."
        ) from None


def _json_job(origin: str, line: str, chat: bool, params: SamplingParams) -> Job:
    """A line is a string, or an object with `prompt` or `messages` and any sampling settings."""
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
    try:
        params = with_keywords(params, settings)
    except RequestError as fault:
        raise RequestError(f"{origin}: {fault}") from None
    if "messages" in record:
        return Job(origin, record["messages"], True, params)
    return prompt_job(origin, record["prompt"], chat, params)
