"""The options that shape graphs and weights: as a user gives them, and with defaults filled in."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from neuron_mixtral import validation
from neuron_mixtral.config import ModelConfig
from neuron_mixtral.errors import SettingsError

log = logging.getLogger(__name__)

DTYPES = ("bfloat16", "float16", "float32")
MAX_RANKS = 64
# Never the checkpoint's own limit: some claim a million positions.
DEFAULT_MAX_LENGTH = 2048


@dataclass(frozen=True)
class Settings:
    batch_size: tuple[int, ...] = (4,)  # ascending decode batches
    max_length: tuple[int, ...] = (DEFAULT_MAX_LENGTH,)  # ascending context buckets
    chunk_size: int = 512
    tp_degree: int = 1
    dtype: str = "bfloat16"
    quantize: str | None = None

    @property
    def slots(self) -> int:
        return self.batch_size[-1]

    @property
    def positions(self) -> int:
        """The most tokens that a sequence may hold."""
        return self.max_length[-1]

    def __str__(self) -> str:
        return ", ".join(f"{k} {self.show(v)}" for k, v in asdict(self).items() if v is not None)

    @staticmethod
    def show(value: object) -> str:
        """A setting as it is typed on the command line."""
        return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)

    def ring_cells(self, config: ModelConfig) -> int:
        """Cache cells a slot: memory stops growing at the window."""
        return min(self.positions, config.sliding_window or self.positions)


@dataclass(frozen=True)
class Options:
    """None means "not given": take the default, or the artifact's value."""

    batch_size: int | Sequence[int] | None = None
    max_length: int | Sequence[int] | None = None
    chunk_size: int | None = None
    tp_degree: int | None = None
    dtype: Any = None  # a name or a torch.dtype
    quantize: str | None = None
    sliding_window: int | None = None  # 0 turns the checkpoint's window off

    def __post_init__(self) -> None:
        self.given()
        if self.sliding_window is not None:
            validation.integer(SettingsError, "sliding_window", self.sliding_window, 0)

    def given(self) -> dict[str, Any]:
        """The `Settings` fields that were given, checked and in their normal form."""
        given: dict[str, Any] = {}
        if self.batch_size is not None:
            given["batch_size"] = _sizes("batch_size", self.batch_size, 1, 4096)
        if self.max_length is not None:
            given["max_length"] = _sizes("max_length", self.max_length, 2, 2**22)
        if self.chunk_size is not None:
            given["chunk_size"] = validation.integer(
                SettingsError, "chunk_size", self.chunk_size, 1
            )
        if self.tp_degree is not None:
            given["tp_degree"] = validation.integer(
                SettingsError, "tp_degree", self.tp_degree, 1, MAX_RANKS
            )
        if self.dtype is not None:
            name = str(self.dtype).removeprefix("torch.")
            given["dtype"] = validation.choice(SettingsError, "dtype", name, DTYPES)
        if self.quantize is not None:
            given["quantize"] = validation.choice(
                SettingsError, "quantize", self.quantize, ["int8"]
            )
        return given

    def resolve(self, config: ModelConfig) -> tuple[ModelConfig, Settings]:
        """The model with any window override, and complete settings for it."""
        trained = config.trained_positions or DEFAULT_MAX_LENGTH
        settings = Settings(**{"max_length": (min(DEFAULT_MAX_LENGTH, trained),), **self.given()})
        settings = replace(settings, chunk_size=min(settings.chunk_size, settings.positions))
        if config.position_limit and settings.positions > config.position_limit:
            raise SettingsError(
                f"max_length {settings.positions} is above {config.position_limit}, where this "
                "model switches to a dynamic rotary scaling that is not supported"
            )
        if config.trained_positions and settings.positions > trained:
            log.warning(
                "max_length %d is above the %d positions that the model was trained on",
                settings.positions,
                trained,
            )
        if self.sliding_window is not None:
            config = replace(config, sliding_window=self.sliding_window or None)
        elif config.family == "mixtral" and config.sliding_window == 4096:
            log.warning(
                "This checkpoint has sliding_window 4096, which Mixtral first shipped with by "
                "mistake: text further back is forgotten. sliding_window=0 turns it off."
            )
        return config, settings


def _sizes(name: str, value: Any, low: int, high: int) -> tuple[int, ...]:
    values = value if isinstance(value, list | tuple) else [value]
    if not values:
        raise SettingsError(f"{name} cannot be an empty list")
    return tuple(sorted({validation.integer(SettingsError, name, v, low, high) for v in values}))
