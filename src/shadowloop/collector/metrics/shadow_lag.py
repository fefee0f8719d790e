"""The lag of the shadow topic's partitions that one worker has."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from shadowloop.collector.metrics.families import Values, gauge
from shadowloop.records.kafka_settings import KafkaSettings


class ShadowLag(Collector):
    def __init__(self, settings: KafkaSettings, lag: Callable[[], Mapping[int, int]]) -> None:
        self._names = settings.shadow_group, settings.shadow_topic
        self._lag = lag

    def collect(self) -> Iterator[Metric]:
        lags: Values = {(*self._names, str(each)): lag for each, lag in self._lag().items()}
        meaning = "Messages past the group's committed offset."
        yield gauge("kafka_lag", meaning, "group topic partition", lags)
