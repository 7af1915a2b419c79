"""How a model writes calls, and the grammar that holds it to that."""

import hashlib
import string
from collections.abc import Callable
from dataclasses import dataclass

from neuron_mixtral.core.schemas import Schema
from neuron_mixtral.text import lark
from neuron_mixtral.text.tools.offer import Tools

_ID_LETTERS = string.ascii_letters + string.digits


@dataclass(frozen=True)
class CallSyntax:
    """A marker and then a list of {name, arguments}, or each such object between two tags."""

    markers: tuple[str, ...]  # any of these begins the calls. The first is the usual one
    closer: str | None = None  # the second tag
    has_ids: bool = False  # the model may follow the arguments with an id

    @property
    def opening(self) -> str:
        """What follows a marker."""
        return '{"' if self.closer else '[{"'


def call_id(source: bytes) -> str:
    """Nine letters and digits, which is the only form that Mistral's models know."""
    return "".join(_ID_LETTERS[byte % 62] for byte in hashlib.sha256(source).digest()[:9])


def calls_grammar(
    syntax: CallSyntax,
    tools: Tools,
    special_id: Callable[[str], int | None],
    from_start: bool,
    answer: Schema | None,
) -> str:
    """For what follows the first marker, or `from_start` for all of it, with `answer` instead."""

    def tag(text: str) -> str:
        id_ = special_id(text)
        return lark.literal(text) if id_ is None else f"<[{id_}]>"

    marker = tag(syntax.markers[0])
    if syntax.closer:
        first = f"call {lark.GAP} {tag(syntax.closer)}"
        calls, more = f"{lark.GAP} {first}", f"({lark.GAP} {marker} {lark.GAP} {first})*"
        calls += f" {more} {lark.GAP}" if tools.parallel else ""
    else:
        more = f'("," {lark.GAP} call)*' if tools.parallel else ""
        calls = f'{lark.GAP} "[" {lark.GAP} call {more} {lark.GAP} "]"'
    start = f"{marker} calls" if from_start else "calls"
    rules = {"start": f'{start} | " "? answer' if answer is not None else start, "calls": calls}
    if answer is not None:
        rules["answer"] = lark.json_value(answer)

    def key(name: str) -> str:
        quoted = lark.literal(f'"{name}":')
        return f"{lark.GAP} {quoted} {lark.GAP}"

    id_ = f'("," {key("id")} /"[A-Za-z0-9]{{9}}"/)?' if syntax.has_ids else ""
    each = " | ".join(f"call_{index}" for index in range(len(tools.callable)))
    rules["call"] = f'"{{" {key("name")} ({each}) {id_} {lark.GAP} "}}"'
    for index, (name, schema) in enumerate(tools.callable.items()):
        named = lark.literal(f'"{name}",')
        rules[f"call_{index}"] = f"{named} {key('arguments')} arguments_{index}"
        rules[f"arguments_{index}"] = lark.json_value(schema)
    return lark.grammar(rules)
