"""Prometheus metrics, with the names that vLLM gives the same quantities after its prefix."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from neuron_mixtral.engine.loop import Engine

PREFIX = "neuron_mixtral_"
_SECONDS = 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.2, 2.5, 5, 10, 20, 40, 60, 120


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
        scheduler, counters = self.engine.scheduler, self.engine.counters
        for name, meaning, value in (
            ("slots", "Sequences that can run at once.", scheduler.slots.count),
            ("num_requests_running", "Sequences that hold a slot.", len(scheduler.running)),
            ("num_requests_waiting", "Sequences in the queue.", len(scheduler.waiting)),
        ):
            yield GaugeMetricFamily(PREFIX + name, meaning, value)
        for name, meaning, value in (
            ("steps", "Steps run.", counters.steps),
            ("computed_tokens", "Real tokens in those steps.", counters.tokens),
            ("padding_tokens", "Places in those steps that held no token.", counters.padded_tokens),
            ("prefix_cache_hits", "Prompt tokens found in a slot.", scheduler.reused_tokens),
        ):
            yield CounterMetricFamily(PREFIX + name, meaning, value)
