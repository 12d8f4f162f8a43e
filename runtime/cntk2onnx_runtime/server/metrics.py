"""What /metrics reports."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_REQUESTS = (1, 2, 4, 8, 16, 32, 64, 128)


class Metrics:
    """No label holds text from a request, so clients cannot grow the set."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("cntk2onnx_requests", "Inference requests answered", ["status"], registry=registry)
        self.request_seconds = Histogram(
            "cntk2onnx_request_seconds", "From a request's headers to its answer", buckets=_SECONDS, registry=registry
        )
        self.call_seconds = Histogram(
            "cntk2onnx_call_seconds", "Time in each call of the model", buckets=_SECONDS, registry=registry
        )
        self.call_requests = Histogram(
            "cntk2onnx_call_requests", "Requests in each call of the model", buckets=_REQUESTS, registry=registry
        )
        self.queue_depth = Gauge("cntk2onnx_queue_depth", "Requests that wait or run", registry=registry)
