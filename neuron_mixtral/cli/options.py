"""The flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_type_hints

from typer import Argument, Option

from neuron_mixtral.errors import SettingsError
from neuron_mixtral.settings import Options

if TYPE_CHECKING:
    from neuron_mixtral.session import Session

Source = Annotated[
    str, Argument(help="A hub id, a checkpoint folder, a GGUF file or a compiled folder.")
]
Json = Annotated[bool, Option("--json", help="Print machine-readable results.")]
CacheDir = Annotated[
    Path | None,
    Option(help="The graph cache. [default: $NEURON_MIXTRAL_CACHE, or ~/.cache/neuron-mixtral]"),
]
InstanceName = Annotated[str | None, Option(help="An instance type, such as inf2.24xlarge.")]
Target = Annotated[str | None, Option(help="A chip: inf2, trn1, trn2 or trn3.")]


@dataclass(frozen=True)
class ShapeFlags:
    batch_size: Annotated[
        str | None,
        Option(metavar="N,...", help="Decode batches; the largest is the slot count. [default: 4]"),
    ] = None
    max_length: Annotated[
        str | None,
        Option(
            metavar="N,...",
            help="Prompt plus new tokens; a list names context buckets. [default: 2048]",
        ),
    ] = None
    chunk_size: Annotated[int | None, Option(help="The widest prefill step. [default: 512]")] = None
    tp_degree: Annotated[
        int | None, Option(help="Tensor-parallel ranks. [default: what fits the instance, or 1]")
    ] = None
    dtype: Annotated[str | None, Option(help="bfloat16 (the default), float16 or float32.")] = None
    quantize: Annotated[str | None, Option(help="int8: weights take half the memory.")] = None
    sliding_window: Annotated[
        int | None, Option(help="Override the checkpoint's window; 0 turns it off.")
    ] = None
    revision: Annotated[str | None, Option(help="A hub branch, tag or commit.")] = None
    cache_dir: CacheDir = None

    def options(self) -> Options:
        values = {field.name: getattr(self, field.name) for field in fields(Options)}
        for name in ("batch_size", "max_length"):
            values[name] = None if values[name] is None else integer_list(name, values[name])
        return Options(**values)


@dataclass(frozen=True)
class LoadFlags(ShapeFlags):
    backend: Annotated[str, Option(help="auto, neuron, sim or torch.")] = "auto"
    batching: Annotated[str, Option(help="continuous or static.")] = "continuous"
    device: Annotated[str | None, Option(help="For the torch backend: cpu or cuda.")] = None
    weights: Annotated[str | None, Option(help="Where a compiled folder's weights are.")] = None

    def keywords(self) -> dict[str, Any]:
        """These flags as `from_pretrained` takes them."""
        return {**vars(self), **vars(self.options())}

    def load(self, source: str) -> "Session":
        options = self.options()
        from neuron_mixtral.session import Session

        loading = {name: value for name, value in vars(self).items() if name not in vars(options)}
        return Session(source, options, **loading)


def integer_list(name: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise SettingsError(f"{name} must be integers with commas between, not {text!r}") from None


def flag_groups(**groups: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Show typer each named parameter, a dataclass, as one flag for each of its fields."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def gathered(**given: Any) -> None:
            for name, group in groups.items():
                given[name] = group(
                    **{field.name: given.pop(field.name) for field in fields(group)}
                )
            command(**given)

        keyword = inspect.Parameter.KEYWORD_ONLY
        own = inspect.signature(command).parameters.values()
        parameters = [p.replace(kind=keyword) for p in own if p.name not in groups]
        for group in groups.values():
            hints = get_type_hints(group, include_extras=True)
            parameters += [
                inspect.Parameter(f.name, keyword, default=f.default, annotation=hints[f.name])
                for f in fields(group)
            ]
        gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gathered.__annotations__ = {p.name: p.annotation for p in parameters}
        return gathered

    return decorate
