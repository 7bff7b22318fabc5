"""What /metrics shows."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rtp_llm_mori.serve.request_table import RequestTable
from rtp_llm_mori.spec.placement import Placement

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)
_PREFIX = "rtp_llm_mori"


class Metrics:
    def __init__(self, table: RequestTable) -> None:
        self._table = table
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
        about = "Tokens routed to an expert, summed over layers; the rank is the one that holds it"
        experts = CounterMetricFamily(f"{_PREFIX}_expert_tokens", about, labels=["expert", "rank"])
        placement = Placement(len(table.expert_tokens), len(table.open_requests))
        for rank in range(placement.ep_size):
            for expert in placement.experts_of(rank):
                experts.add_metric([str(expert), str(rank)], table.expert_tokens[expert])
        yield experts

    def _seconds(self, name: str, about: str) -> Histogram:
        return Histogram(f"{_PREFIX}_{name}_seconds", about, buckets=_SECONDS, registry=self._registry)
