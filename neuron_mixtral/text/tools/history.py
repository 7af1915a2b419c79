"""Past calls and their results, among a chat's messages."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from neuron_mixtral.core import schemas, validation
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text.tools.offer import function_of
from neuron_mixtral.text.turns import Message


def has_tools(messages: list[Message]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in messages)


def checked(messages: list[Message], require_room: Callable[[int], None]) -> list[Message]:
    """Each call with an id and parsed arguments, and each result with its call's id and name.

    A result whose call is missing is kept, since clients trim their histories.
    `require_room` gets the length of the arguments before they are parsed.
    """
    found: list[Message] = []
    unanswered: dict[str, str] = {}  # the names of the latest calls, by id
    for index, message in enumerate(messages):
        where = f"message {index}"
        if "tool_calls" in message:
            if message["role"] != "assistant" or not isinstance(
                message["tool_calls"], list | tuple
            ):
                raise RequestError(f"tool_calls in {where} must be a list, and the assistant's")
            calls = [
                _call(f"call {number} of {where}", call, require_room)
                for number, call in enumerate(message["tool_calls"])
            ]
            unanswered = {call["id"]: call["function"]["name"] for call in calls}
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool":
            id_ = message.get("tool_call_id", next(iter(unanswered), where))
            validation.text(RequestError, f"the tool_call_id of {where}", id_)
            named = {"name": unanswered.pop(id_)} if id_ in unanswered else {}
            message = {**named, **message, "tool_call_id": id_}
        found.append(message)
    return found


def parsed(text: str) -> Any:
    """The value that a text spells in JSON, or else the text."""
    try:
        return json.loads(text or "{}")
    except ValueError:
        return text


def written(call: Mapping[str, Any]) -> dict[str, Any]:
    """A call as a model writes it."""
    return {key: call["function"][key] for key in ("name", "arguments")}


def dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _call(where: str, call: Any, require_room: Callable[[int], None]) -> dict[str, Any]:
    function = function_of(where, call)
    arguments = function.get("arguments", "")
    if not isinstance(arguments, str):
        arguments = schemas.json_text(f"the arguments of {where}", arguments)
    require_room(len(arguments))
    id_ = validation.text(RequestError, f"the id of {where}", call.get("id") or where)
    function = {"name": function["name"], "arguments": parsed(arguments)}
    return {"id": id_, "type": "function", "function": function}
