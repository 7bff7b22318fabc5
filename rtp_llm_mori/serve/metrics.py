"""What /metrics shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rtp_llm_mori.serve.load_stats import LoadStats
from rtp_llm_mori.serve.request_table import RequestTable

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_PREFIX = "rtp_llm_mori"


class Metrics:
    def __init__(self, table: RequestTable, load: LoadStats) -> None:
        self._table, self._load = table, load
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter(f"{_PREFIX}_requests", "Requests that have ended", ["outcome"], registry=registry)
        self.refusals = Counter(f"{_PREFIX}_refusals", "Error responses", ["status"], registry=registry)
        self.first_token = self._seconds("time_to_first_token", "From a request's arrival to its first token")
        self.next_token = self._seconds("time_between_tokens", "From one of a request's tokens to the next")
        self.duration = self._seconds("request_duration", "From a request's arrival to its last token")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        table = self._table
        for kind, name, about, values in (
            (GaugeMetricFamily, "open_requests", "Requests running or waiting", table.open_requests),
            (CounterMetricFamily, "prompt_tokens", "Prompt tokens accepted", table.prompt_tokens),
            (CounterMetricFamily, "generated_tokens", "Tokens generated", table.generated_tokens),
        ):
            family = kind(f"{_PREFIX}_{name}", about, labels=["rank"])
            for rank, value in enumerate(values):
                family.add_metric([str(rank)], value)
            yield family
        yield from self._load_families()

    def _load_families(self) -> Iterator[Metric]:
        load = self._load
        for label, about, counts in (
            ("expert", "Tokens routed to an expert", load.by_expert),
            ("rank", "Tokens routed to a rank's experts, once for each expert", load.by_rank),
        ):
            family = CounterMetricFamily(f"{_PREFIX}_{label}_tokens", about, labels=["layer", label])
            for layer in load.layers:
                for index, count in enumerate(counts[layer].tolist()):
                    family.add_metric([str(layer), str(index)], count)
            yield family
        about, ratios = "The busiest rank's recent load over the mean", load.imbalance()
        imbalance = GaugeMetricFamily(f"{_PREFIX}_imbalance", about, labels=["layer"])
        for layer in load.layers:
            imbalance.add_metric([str(layer)], ratios[layer])
        yield imbalance

    def _seconds(self, name: str, about: str) -> Histogram:
        return Histogram(f"{_PREFIX}_{name}_seconds", about, buckets=_SECONDS, registry=self._registry)
