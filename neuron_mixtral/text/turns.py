"""A conversation's messages: checked, and rearranged for a strict template as Mistral does it."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from neuron_mixtral.core import validation
from neuron_mixtral.errors import RequestError

Message = dict[str, Any]
_BLANK_LINE = "\n\n"


def checked(messages: Any) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a non-empty list of {role, content} objects")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise RequestError(f"message {index} must be an object with a role and content")
        validation.text(RequestError, f"the role of message {index}", message.get("role"))
        if message.get("content") is not None or not message.get("tool_calls"):
            validation.text(RequestError, f"the content of message {index}", message.get("content"))
        if not re.fullmatch("[a-z_]+", message["role"]):
            raise RequestError(
                f"the role of message {index} is {validation.brief(message['role'])}; roles are "
                "lower-case words such as system, user and assistant"
            )
        if message.get("prefix"):
            raise RequestError(f"message {index} sets prefix; continuing a turn is not supported")
    # Clients send unused fields as null or [], and some templates take `tool_calls: []` for a call.
    used = ({k: v for k, v in each.items() if v is not None and v != []} for each in messages)
    return [{**each, "content": each.get("content", "")} for each in used]


def alternating(messages: list[Message]) -> list[Message]:
    """At most one system turn, then a user's, and no speaker twice in a row."""
    system = [{**m, "role": "system"} for m in messages if m["role"] in ("system", "developer")]
    others = [m for m in messages if m["role"] not in ("system", "developer")]
    turns = [_joined(system)] if any(message["content"] for message in system) else []
    if not others or others[0]["role"] == "assistant":
        turns.append({"role": "user", "content": ""})
    for role, group in groupby(others, lambda message: message["role"]):
        run = list(group)
        turns += [_joined(run)] if role in ("user", "assistant") else run
    return turns


def without_system(turns: list[Message], in_last: bool) -> list[Message]:
    """`alternating` turns, with the system text at the start of the first or last user turn."""
    system, *others = turns
    users = [index for index, turn in enumerate(others) if turn["role"] == "user"]
    if system["role"] != "system" or not users:
        return turns
    at = users[-1 if in_last else 0]
    others[at] = {**others[at], "content": system["content"] + _BLANK_LINE + others[at]["content"]}
    return others


def _joined(run: list[Message]) -> Message:
    joined = {**run[0], "content": _BLANK_LINE.join(m["content"] for m in run if m["content"])}
    calls = [call for message in run for call in message.get("tool_calls", ())]
    return joined | {"tool_calls": calls} if calls else joined
