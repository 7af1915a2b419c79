"""Messages to a prompt, through the checkpoint's chat template."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from neuron_mixtral.core import validation
from neuron_mixtral.errors import RequestError

Message = dict[str, Any]


def render(template: str | None, messages: Any, special: Mapping[str, str]) -> str:
    checked = _checked(messages)
    if template is None:
        raise RequestError("this checkpoint has no chat template; send a plain prompt instead")
    try:
        return _render(template, checked, special)
    except RequestError:
        if [message["role"] for message in checked[:2]] != ["system", "user"]:
            raise
    # Mixtral's first template has no system role. Mistral's own encoder puts that text before
    # the first user turn, with a blank line between.
    system, user, *rest = checked
    merged = {**user, "content": f"{system['content']}\n\n{user['content']}"}
    return _render(template, [merged, *rest], special)


def _render(template: str, messages: list[Message], special: Mapping[str, str]) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        rendered, _ = render_jinja_template(
            conversations=[messages], chat_template=template, add_generation_prompt=True, **special
        )
    except Exception as fault:  # a template is a program, and can fail in any way
        raise RequestError(f"the chat template refused these messages: {fault}") from fault
    return validation.text(RequestError, "the rendered chat", rendered[0])


def _checked(messages: Any) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RequestError("messages must be a non-empty list of {role, content} objects")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise RequestError(f"message {index} must be an object with a role and content")
        for key in ("role", "content"):
            validation.text(RequestError, f"the {key} of message {index}", message.get(key))
        # Many templates silently drop a turn whose role they do not know.
        if not re.fullmatch("[a-z_]+", message["role"]):
            raise RequestError(
                f"the role of message {index} is {validation.brief(message['role'])}; roles are "
                "lower-case words such as system, user and assistant"
            )
    return [dict(message) for message in messages]
