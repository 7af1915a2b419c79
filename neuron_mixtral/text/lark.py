"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from llguidance import regex_to_lark

from neuron_mixtral.core.schemas import Schema

# A space, or a new line with its indent. With no bound, a model can write spaces to its last token.
_SPACE = r" |\n[ \t]{0,32}"
GAP = f"/{_SPACE}/?"
_NAMES_CONTROL = re.compile(r"\\(u00|x)([01]|7[fF])|\x7f")


def grammar(rules: Mapping[str, str]) -> str:
    """With no forcing, the model chooses how fixed text is cut into tokens."""
    lines = (f"{name}: {rule}" for name, rule in rules.items())
    return "\n".join(['%llguidance {"no_forcing": true}', *lines])


def literal(text: str) -> str:
    return json.dumps(text)


def json_value(schema: Schema) -> str:
    r"""No \u escapes, with which a further key could repeat a listed one and give it any value.

    Only a schema that names a control character gets them, since nothing else can spell one.
    """
    escapes = 'nrbtf"\\' + ("u" if _NAMES_CONTROL.search(json.dumps(schema)) else "")
    options = {"whitespace_pattern": _SPACE, "json_allowed_escapes": escapes}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def schema_grammar(schema: Schema) -> str:
    """A space may come first, since SentencePiece models begin nearly every text with one."""
    return grammar({"start": '" "? answer', "answer": json_value(schema)})


def regex_grammar(regex: str, after_space: bool) -> str:
    r"""`after_space` is for a text whose first space is not shown. \d and \w are ASCII."""
    space = '" " ' if after_space else ""
    return grammar({"start": "TEXT", "TEXT": f"{space}/{regex_to_lark(regex, 'dw')}/"})
