"""Prometheus metrics, with the names that vLLM gives the same quantities after its prefix."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from neuron_mixtral.engine.loop import Engine

PREFIX = "neuron_mixtral_"
_SECONDS = 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.2, 2.5, 5, 10, 20, 40, 60, 120
# Each with its key in `Engine.stats`.
_GAUGES = {
    "slots": ("slots", "Sequences that can run at once."),
    "num_requests_running": ("running", "Sequences that hold pages."),
    "num_requests_waiting": ("waiting", "Sequences that wait for a turn, or for pages."),
    "pages": ("pages", "Pages in the KV cache."),
    "pages_in_use": ("pages_in_use", "Pages that running sequences hold."),
}
_COUNTERS = {
    "steps": ("steps", "Steps run."),
    "computed_tokens": ("computed_tokens", "Real tokens in those steps."),
    "padding_tokens": ("padding_tokens", "Places in those steps that held no token."),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens found in shared pages."),
    "num_preemptions": ("preemptions", "Times that a sequence gave its pages up."),
}


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.engine: Engine | None = None  # once the model has loaded
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(PREFIX + name, meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(PREFIX + name, meaning, buckets=_SECONDS, registry=registry)

        self.requests = counter("http_requests", "Requests that have ended.", "status")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in admitted prompts.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.first_token = histogram("time_to_first_token_seconds", "From admission.")
        self.between_tokens = histogram("inter_token_latency_seconds", "Within one answer.")
        self.latency = histogram("e2e_request_latency_seconds", "Of requests that succeeded.")

    def collect(self) -> Iterator[Metric]:
        if self.engine is None:
            return
        stats = self.engine.stats() | {"slots": self.engine.scheduler.seats}
        for family, table in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, (stat, meaning) in table.items():
                yield family(PREFIX + name, meaning, stats[stat])
