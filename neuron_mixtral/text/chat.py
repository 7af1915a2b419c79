"""Messages to a prompt, through the checkpoint's chat template."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from neuron_mixtral.core import validation
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text import turns
from neuron_mixtral.text.turns import Message
from neuron_mixtral.text.variables import Variables

Definitions = list[dict[str, Any]]  # of tools
# Stands for a message's text, to see whether a template prints it. No filter changes digits.
_TAG, _TAGS = "730195{}591037", re.compile(r"730195(\d+?)591037")


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special: Mapping[str, str]  # bos_token and so on
    system_goes_last: bool  # which user turn takes the system text, if the template will not
    variables: Variables = field(default_factory=dict)  # the caller's, for one chat

    def render(self, messages: list[Message], tools: Definitions | None = None) -> str:
        """The messages as they are if the template takes them all, or else rearranged."""
        with suppress(RequestError):
            return self._render_all(messages, tools)
        alternating = turns.alternating(messages)
        with suppress(RequestError):
            if alternating != messages:
                return self._render_all(alternating, tools)
        return self._render_all(turns.without_system(alternating, self.system_goes_last), tools)

    def frame(self) -> str:
        """What the template writes around ordinary turns."""
        roles = "system", "user", "assistant", "user"
        return self.render([{"role": role, "content": "a"} for role in roles])

    def _render_all(self, messages: list[Message], tools: Definitions | None) -> str:
        """Many templates skip a turn whose role they do not expect there, and say nothing."""
        tagged = [
            {**message, "content": message["content"] and _TAG.format(index)}
            for index, message in enumerate(messages)
        ]
        printed = set(_TAGS.findall(self._render(tagged, tools)))
        for index, message in enumerate(messages):
            # Hermes's template has no place for words beside a call.
            if message["content"] and str(index) not in printed and "tool_calls" not in message:
                role = validation.brief(message["role"])
                raise RequestError(f"the chat template leaves out a message whose role is {role}")
        return self._render(messages, tools)

    def _render(self, messages: list[Message], tools: Definitions | None) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered, _ = render_jinja_template(
                conversations=[messages],
                tools=tools,
                chat_template=self.source,
                add_generation_prompt=True,
                **{**self.variables, **self.special},
            )
        except Exception as fault:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template refused these messages: {fault}") from fault
        return validation.text(RequestError, "the rendered chat", rendered[0])
