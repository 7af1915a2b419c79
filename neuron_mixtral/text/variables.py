"""A caller's own variables for the chat template: `chat_template_kwargs`."""

import json
import re
from collections.abc import Mapping
from typing import Any

from neuron_mixtral.core import schemas, validation
from neuron_mixtral.errors import RequestError

Variables = Mapping[str, Any]
KEYWORD = "chat_template_kwargs"
MAX_CHARACTERS = 2**19
# What we give the template, the arguments of transformers' renderer, and a template's functions.
_RESERVED = {
    *("messages", "tools", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("conversation", "conversations", "chat_template", "return_assistant_tokens_mask"),
    *("raise_exception", "strftime_now", "namespace", "range", "dict", "self"),
}


def read_variables(given: Any) -> Variables:
    """A copy that holds only what JSON can, so that all of its strings can be found."""
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise RequestError(f"{KEYWORD} must be an object, not {validation.brief(given)}")
    for name in given:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
            raise RequestError(f"{validation.brief(name)} in {KEYWORD} is not a variable's name")
        if name in _RESERVED or name.endswith("_token"):
            raise RequestError(f"{name} is reserved, and cannot be set in {KEYWORD}")
    return json.loads(schemas.json_text(KEYWORD, dict(given), MAX_CHARACTERS))
