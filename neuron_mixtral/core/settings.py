"""What shapes a model's graphs and weights, once `Options` have had their defaults filled in."""

from dataclasses import asdict, dataclass

from neuron_mixtral.core.config import ModelConfig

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
