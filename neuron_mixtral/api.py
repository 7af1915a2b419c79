"""`NeuronMixtral`, the Python front door."""

import inspect
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from functools import wraps
from numbers import Number
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, cast, overload

import torch
from torch import Tensor

from neuron_mixtral.batching import padding
from neuron_mixtral.core import validation
from neuron_mixtral.core.completion import Completion, Piece
from neuron_mixtral.core.files import PathLike
from neuron_mixtral.core.options import Options
from neuron_mixtral.core.sampling_params import SamplingParams
from neuron_mixtral.engine.session import Params, Session
from neuron_mixtral.errors import RequestError
from neuron_mixtral.text.tools.offer import read_tools
from neuron_mixtral.text.variables import read_variables

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]
_P = ParamSpec("_P")
_R = TypeVar("_R")


def _with_keywords_of(
    record: Callable[_P, Options],
) -> Callable[[Callable[..., _R]], Callable[Concatenate[Any, PathLike, _P], _R]]:
    """Show callers, `help` and type checkers the fields of `record` in place of `options`."""

    def decorate(load: Callable[..., _R]) -> Any:
        @wraps(load)
        def by_keyword(cls: type, source: PathLike, **keywords: Any) -> _R:
            return load(cls, source, cast(Any, record)(**keywords))

        own = inspect.signature(load)
        leading, derived = list(own.parameters.values())[:2], inspect.signature(record).parameters
        cast(Any, by_keyword).__signature__ = own.replace(parameters=[*leading, *derived.values()])
        return by_keyword

    return decorate


class NeuronMixtral:
    """A loaded model. Calls from several threads share one batch. Use `from_pretrained`."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @classmethod
    @_with_keywords_of(Options)
    def from_pretrained(cls, source: PathLike, options: Options) -> "NeuronMixtral":
        """Load a hub id, a checkpoint folder, a GGUF file, or a folder written by `compile`.

        An option left as None takes its default, or the artifact's value. See docs/usage.md.
        """
        return cls(Session(source, options))

    @property
    def backend(self) -> str:
        """The backend in use: "neuron", "sim" or "torch"."""
        return self._session.backend

    @property
    def max_length(self) -> int:
        """The most tokens in a prompt and its answer together."""
        return self._session.prompts.max_length

    @overload
    def generate(
        self, prompts: str | list[int], *, params: Params = None, **settings: Any
    ) -> Completion: ...

    @overload
    def generate(
        self, prompts: Sequence[Prompt], *, params: Params = None, **settings: Any
    ) -> list[Completion]: ...

    @overload
    def generate(
        self,
        prompts: Tensor | None = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pad_token_id: int | None = None,
        params: Params = None,
        **settings: Any,
    ) -> Tensor: ...

    def generate(
        self,
        prompts: Any = None,
        *,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pad_token_id: int | None = None,
        params: Params = None,
        **settings: Any,
    ) -> Completion | list[Completion] | Tensor:
        """Continue one prompt or many, each a text or a list of token ids.

        A tensor of ids gives a tensor, as in transformers: each row, its new tokens, then padding.
        `settings` are the fields of `SamplingParams`, and override those in `params`.
        """
        if (prompts is None) == (input_ids is None):
            raise RequestError("pass either prompts or input_ids")
        if input_ids is not None or isinstance(prompts, Tensor):
            ids = prompts if input_ids is None else input_ids
            return self._generate_tensor(ids, attention_mask, pad_token_id, params, settings)
        if attention_mask is not None or pad_token_id is not None:
            raise RequestError("attention_mask and pad_token_id apply only to a tensor of ids")
        if hasattr(prompts, "tolist"):
            prompts = prompts.tolist()
        is_list = isinstance(prompts, list | tuple)
        is_batch = is_list and not (prompts and isinstance(prompts[0], Number))
        requests = self._session.requests(prompts if is_batch else [prompts], params, settings)
        done = list(self._session.completions(requests))
        return done if is_batch else done[0]

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        *,
        params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Any:
        """The `Completion` for one conversation, or a list of them for a list of conversations.

        Tools, calls and results have OpenAI's shapes. See docs/tools.md.
        """
        is_batch = _starts_with(messages, list | tuple)
        chats = messages if is_batch else [messages]
        offer = read_tools(tools, tool_choice, parallel_tool_calls)
        variables = read_variables(chat_template_kwargs)
        requests = self._session.requests(chats, params, settings, True, offer, variables)
        done = list(self._session.completions(requests))
        return done if is_batch else done[0]

    def stream(
        self,
        prompt: Prompt | Messages,
        *,
        params: SamplingParams | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> Generator[Piece, None, None]:
        """Yield a `Piece` for each new token of one prompt or one conversation.

        Closing or dropping the generator frees its pages.
        """
        offer = read_tools(tools, tool_choice, parallel_tool_calls)
        is_chat = _starts_with(prompt, Mapping)
        variables = read_variables(chat_template_kwargs)
        requests = self._session.requests([prompt], params, settings, is_chat, offer, variables)

        def pieces() -> Generator[Piece, None, None]:
            with closing(self._session.run(requests)) as events:
                for _, piece in events:
                    yield piece

        return pieces()

    def stats(self) -> dict[str, int]:
        """Counters since loading, and what is in use now. See docs/usage.md."""
        return self._session.worker.engine.stats()

    def close(self) -> None:
        """Release the model. Calls that are still waiting end with an error."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _generate_tensor(
        self, ids: Any, mask: Any, pad_id: int | None, params: Params, settings: dict[str, Any]
    ) -> Tensor:
        if not isinstance(ids, Tensor) or ids.dim() != 2 or ids.is_floating_point() or not len(ids):
            raise RequestError("input_ids must be an integer tensor of shape [batch, length]")
        mask = torch.ones_like(ids) if mask is None else torch.as_tensor(mask)
        if mask.shape != ids.shape:
            raise RequestError(
                f"attention_mask has shape {list(mask.shape)}, but input_ids has {list(ids.shape)}"
            )
        if pad_id is None:
            known = self._session.prompts.config.pad_token_id, *self._session.prompts.eos_ids, 0
            pad_id = next(id_ for id_ in known if id_ is not None)
        pad_id = validation.integer(RequestError, "pad_token_id", pad_id, -(2**31))
        rows = ids.tolist()
        requests = self._session.requests(padding.unpad(rows, mask.tolist()), params, settings)
        asked = (request.sequence.params for request in requests)
        if any(each.logprobs or each.top_logprobs or each.prompt_logprobs for each in asked):
            raise RequestError("a tensor result cannot hold logprobs; pass lists of ids instead")
        answers = [done.token_ids for done in self._session.completions(requests)]
        return torch.tensor(padding.extend(rows, answers, pad_id), device=ids.device)


def _starts_with(value: Any, kind: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], kind)
