"""How each kind of model is told of tools, and of past calls and their results."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, ClassVar

from neuron_mixtral.core import validation
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text import turns
from neuron_mixtral.text.chat import ChatTemplate, Definitions
from neuron_mixtral.text.tools.history import dumped, parsed, written
from neuron_mixtral.text.tools.syntax import CallSyntax, call_id
from neuron_mixtral.text.turns import Message

Escape = Callable[[Any], Any]  # keeps a value's strings from becoming control tokens


@dataclass(frozen=True)
class ToolFormat(ABC):
    template: ChatTemplate
    templates: Mapping[str, str]  # all of the checkpoint's, by name
    added: Collection[str]  # the tokens that were added to the vocabulary
    space: str  # what goes before each stretch of text: a space for SentencePiece

    syntax: ClassVar[CallSyntax]
    markers: ClassVar[tuple[str, ...]]  # control tokens, whether or not they are flagged so

    @abstractmethod
    def fits(self) -> bool:
        """Whether the model was trained on this format."""

    @abstractmethod
    def render(self, messages: list[Message], tools: Definitions, escape: Escape) -> str: ...


class Mistral(ToolFormat):
    """Version 3, as mistral-common writes it. The hub's template loses the system text."""

    syntax = CallSyntax(("[TOOL_CALLS]",), has_ids=True)
    markers = (
        *("[INST]", "[/INST]", "[TOOL_CALLS]"),
        *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
    )

    def fits(self) -> bool:
        source = self.template.source
        has_tokens = all(marker in self.added for marker in self.markers)
        has_ends = {"bos_token", "eos_token"} <= self.template.special.keys()
        return has_tokens and has_ends and "[INST]" in source and "[SYSTEM_PROMPT]" not in source

    def render(self, messages: list[Message], tools: Definitions, escape: Escape) -> str:
        def text(value: str) -> str:
            return value and self.space + escape(value)

        if used := [name for name in self.template.variables if name in self.template.source]:
            raise RequestError(
                f"{used[0]} in chat_template_kwargs cannot be combined with Mistral's tool format, "
                "which does not use the template"
            )
        chat = turns.without_system(turns.alternating(messages), in_last=True)
        last_user = max((n for n, turn in enumerate(chat) if turn["role"] == "user"), default=None)
        if last_user is None:
            raise RequestError("Mistral's tool format needs a message from the user")
        parts = [self.template.special["bos_token"]]
        for index, turn in enumerate(chat):
            if index == last_user and tools:
                listed = text(dumped([self._definition(**tool["function"]) for tool in tools]))
                parts.append(f"[AVAILABLE_TOOLS]{listed}[/AVAILABLE_TOOLS]")
            if turn["role"] == "user":
                parts.append(f"[INST]{text(turn['content'])}[/INST]")
            elif turn["role"] == "assistant":
                parts.append(text(turn["content"].rstrip(" ")))
                if calls := turn.get("tool_calls"):
                    made = [written(call) | {"id": self._id(call["id"])} for call in calls]
                    parts.append(f"[TOOL_CALLS]{text(dumped(made))}")
                parts.append(self.template.special["eos_token"])
            elif turn["role"] == "tool":
                id_ = self._id(turn["tool_call_id"])
                result = dumped({"content": parsed(turn["content"]), "call_id": id_})
                parts.append(f"[TOOL_RESULTS]{text(result)}[/TOOL_RESULTS]")
            else:
                role = validation.brief(turn["role"])
                raise RequestError(f"Mistral's tool format has no place for the role {role}")
        return "".join(parts)

    @staticmethod
    def _definition(name: str, description: str = "", **rest: Any) -> dict[str, Any]:
        parameters = rest.get("parameters", {})
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    @staticmethod
    def _id(given: str) -> str:
        return given if re.fullmatch("[A-Za-z0-9]{9}", given) else call_id(given.encode())


class Hermes(ToolFormat):
    """Qwen's too. The checkpoint's template writes all of it."""

    syntax = CallSyntax(("<tool_call>",), closer="</tool_call>")
    markers = (
        *("<tools>", "</tools>", "<tool_call>", "</tool_call>"),
        *("<tool_response>", "</tool_response>"),
    )

    def fits(self) -> bool:
        """Other formats have the same tags, with something other than JSON between them."""
        call = {"id": "a", "type": "function", "function": {"name": "probe", "arguments": {}}}
        chat: list[Message] = [{"role": "user", "content": "a"}]
        chat.append({"role": "assistant", "content": "", "tool_calls": [call]})
        tools = [{"type": "function", "function": {"name": "offered"}}]
        with suppress(RequestError):
            text = self.render(chat, tools, lambda value: value)
            return "offered" in text and bool(re.search(r'<tool_call>\s*\{[^<]*"probe"', text))
        return False

    def render(self, messages: list[Message], tools: Definitions, escape: Escape) -> str:
        source = self.templates.get("tool_use", self.template.source)
        template, messages = replace(self.template, source=source), escape(messages)
        with suppress(RequestError):
            return template.render(messages, escape(tools))
        # Hermes's own template fails on a function that leaves a field out.
        usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
        filled = [{**tool, "function": usual | tool["function"]} for tool in tools]
        return template.render(messages, escape(filled))


class Granite(ToolFormat):
    """From 3.1. Its template lists the tools, but prints only a message's role and content."""

    syntax = CallSyntax(("<|tool_call|>", "<tool_call>"))
    markers = ("<|tool_call|>",)
    _HOW = "To use tools, answer with <|tool_call|> and then a JSON list of the calls."

    def fits(self) -> bool:
        source = self.template.source
        lists_tools = "<|start_of_role|>" in source and "tools" in source
        return "<|tool_call|>" in self.added and lists_tools and "assistant_tool_call" not in source

    def render(self, messages: list[Message], tools: Definitions, escape: Escape) -> str:
        chat = escape(messages)
        for turn in chat:
            if calls := turn.pop("tool_calls", None):
                turn["content"] += "<|tool_call|>" + dumped([written(call) for call in calls])
        if tools and chat[0]["role"] == "system":  # it replaces the text that says how to call
            chat[0]["content"] += f"\n\n{self._HOW}"
        return self.template.render(chat, escape(tools))


class Prompted(ToolFormat):
    """For a model with no format of its own, such as Mixtral-8x7B: it is told one in words.

    Calls are a list, whose end ends the answer. Between pairs of tags, a model that wants to add a
    remark can only make another call.
    """

    syntax = CallSyntax(("<calls>",))
    markers = ()
    _HOW = (
        "You can use these tools:\n{}\n\nTo use tools, write\n"
        '<calls>[{{"name": "the name of the tool", "arguments": {{...}}}}]\n'
        "with an object for each call, and then stop. You will get each result between <result> "
        "and </result>. If you need no tool, or have the results, answer in plain text."
    )

    def fits(self) -> bool:
        return True

    def render(self, messages: list[Message], tools: Definitions, escape: Escape) -> str:
        if not tools and "tool_calls" in self.template.source:
            with suppress(RequestError):  # the template may have its own way to show the past
                return self.template.render(escape(messages))
        chat: list[Message] = []
        for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result:
                results = (f"<result>{message['content']}</result>" for message in run)
                chat.append({"role": "user", "content": "\n".join(results)})
            else:
                chat += map(self._with_calls_as_text, run)
        if tools:
            how = self._HOW.format("\n".join(dumped(tool["function"]) for tool in tools))
            own = [chat.pop(0)["content"]] if chat[0]["role"] == "system" else []
            chat.insert(0, {"role": "system", "content": "\n\n".join([*own, how])})
        return self.template.render(escape(chat))

    @staticmethod
    def _with_calls_as_text(message: Message) -> Message:
        plain = dict(message)
        if calls := plain.pop("tool_calls", None):
            plain["content"] += "<calls>" + dumped([written(call) for call in calls])
        return plain


FORMATS: tuple[type[ToolFormat], ...] = Hermes, Mistral, Granite, Prompted  # the first that fits
