"""What holds one answer to its schema, regex or tools."""

from collections.abc import Collection, Sequence
from functools import cached_property

from neuron_mixtral.core.constraint import Constraint
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text import lark
from neuron_mixtral.text.grammars import Grammars
from neuron_mixtral.text.tokenizer import Tokenizer
from neuron_mixtral.text.tools.calls import CallReader, OnceOpened, Opening
from neuron_mixtral.text.tools.offer import Tools
from neuron_mixtral.text.tools.syntax import calls_grammar


def structure_name(params: SamplingParams, tools: Tools | None) -> str | None:
    """The setting that gives a request a grammar, if any does."""
    given = {"tools": tools, "json_schema": params.json_schema, "regex": params.regex}
    return next((name for name, value in given.items() if value is not None), None)


def is_shaped(params: SamplingParams, tools: Tools | None) -> bool:
    """Whether a grammar has the answer from its first token."""
    return bool(structure_name(params, None) or (tools and tools.required))


def require_compatible(name: str, params: SamplingParams, endings: Collection[int]) -> None:
    """A finished grammar allows only an ending, so there must be one, and never held back."""
    for setting in ("ignore_eos", "min_new_tokens"):
        if getattr(params, setting):
            raise RequestError(f"{setting} cannot be combined with {name}")
    if name == "tools" and params.regex:
        raise RequestError("regex cannot be combined with tools")
    if not endings:
        raise RequestError(
            f"{name} needs an end token, and this model has none: set stop_token_ids"
        )


class Structures:
    """For one model. Grammars are compiled on the caller's thread."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self._tokenizer, self._vocab_size)

    def for_text(
        self, params: SamplingParams, endings: Collection[int], strips_space: bool
    ) -> Constraint:
        if params.regex:
            grammar = lark.regex_grammar(params.regex, strips_space)
            return self._grammars.follower("the regex", grammar, endings)
        grammar = lark.schema_grammar(params.json_schema)
        return self._grammars.follower("the JSON schema", grammar, endings)

    def for_tools(
        self, tools: Tools, params: SamplingParams, endings: Collection[int], prompt: Sequence[int]
    ) -> tuple[Constraint, CallReader]:
        tokenizer, syntax = self._tokenizer, self._tokenizer.tool_format.syntax
        if params.json_schema is not None:
            self.for_text(params, endings, False)  # so that a fault in it is named as its own
        answer = None if tools.required else params.json_schema
        is_free = not is_shaped(params, tools)
        grammar = calls_grammar(syntax, tools, tokenizer.special_id, not is_free, answer)
        try:
            calls = self._grammars.follower("the grammar of the tools", grammar, endings)
        except RequestError:
            for name, schema in tools.callable.items():  # to name the one at fault
                alone = lark.schema_grammar(schema)
                self._grammars.follower(f"the schema of tool {name}", alone, endings)
            raise
        reader = CallReader(Opening(syntax, tokenizer, is_free), prompt)
        return OnceOpened(Opening(syntax, tokenizer, True), calls) if is_free else calls, reader
