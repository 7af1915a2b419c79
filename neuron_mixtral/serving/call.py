"""What every dialect provides: a parsed request that knows how to word its own replies."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from neuron_mixtral.core.completion import Piece
from neuron_mixtral.engine.prompts import Prompts
from neuron_mixtral.engine.request import Request
from neuron_mixtral.errors import RequestError

MAX_SEQUENCES = 128  # in one call


@dataclass(frozen=True)
class Served:
    """What a dialect needs to know of the server."""

    prompts: Prompts
    name: str
    max_prompt_tokens: int | None

    def encode(self, prompt: Any, is_chat: bool = False, keep_last: int | None = None) -> list[int]:
        prompts = self.prompts
        ids = prompts.encode_chat(prompt) if is_chat else prompts.encode(prompt, keep_last)
        if self.max_prompt_tokens and len(ids) > self.max_prompt_tokens:
            raise RequestError(
                f"the prompt has {len(ids)} tokens, and the limit is {self.max_prompt_tokens}"
            )
        return ids

    def token_bytes(self, token: int) -> bytes:
        return self.prompts.tokenizer.token_bytes(token) if self.prompts.tokenizer else b""

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")


def require_few(sequences: int) -> None:
    if not 1 <= sequences <= MAX_SEQUENCES:
        raise RequestError(f"a request may ask for 1 to {MAX_SEQUENCES} answers, not {sequences}")


def encode_json(value: Any) -> bytes:
    """All ASCII, so that no cut in a stream can fall inside a character."""
    return json.dumps(value, separators=(",", ":")).encode()


class Call(ABC):
    dialect: ClassVar[str]
    invalid_status: ClassVar[int]
    is_sse = True  # otherwise a stream is JSON Lines
    stream_end = b""

    def __init__(self, served: Served) -> None:
        self.served = served
        self.streams = False
        self.requests: list[Request] = []
        self.pieces: list[list[Piece]] = []  # of each request, so far

    def parse(self, body: dict[str, Any]) -> None:
        self.requests = self.read(body)
        self.pieces = [[] for _ in self.requests]

    def frame(self, events: Iterable[Any]) -> bytes:
        """Every event ends in a newline, the last one too."""
        form = b"data: %s\n\n" if self.is_sse else b"%s\n"
        return b"".join(form % encode_json(event) for event in events)

    @abstractmethod
    def read(self, body: dict[str, Any]) -> list[Request]: ...

    @abstractmethod
    def reply(self) -> Any:
        """The whole answer. A request that a deadline cut short ends for its length."""

    @abstractmethod
    def events(self, index: int) -> list[Any]:
        """What to stream for the newest piece of request `index`."""

    def closing_events(self) -> list[Any]:
        return []

    @staticmethod
    @abstractmethod
    def error(status: int, message: str) -> Any: ...

    def stream_error(self, status: int, message: str) -> Any:
        return self.error(status, message)
