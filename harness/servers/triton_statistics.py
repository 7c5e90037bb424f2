"""Triton's `/stats` route, converted to Prometheus-like series. It holds a model's exact batch-size histogram."""

from collections.abc import Iterator

from msgspec import Struct, field

from harness.servers.metrics_table import SIZE_COUNT, SIZE_NS, STATS_PREFIX

Sample = tuple[str, dict[str, str], float]
ENGINE_BACKENDS = ("vllm", "tensorrtllm")


class _Duration(Struct, frozen=True):
    count: int = 0
    ns: int = 0


class _SizeStatistics(Struct):
    batch_size: int
    compute_infer: _Duration
    compute_input: _Duration = _Duration()
    compute_output: _Duration = _Duration()


class _ModelStatistics(Struct):
    name: str
    version: str = ""
    inference_count: int = 0
    execution_count: int = 0
    inference_stats: dict[str, _Duration] = {}
    batch_stats: list[_SizeStatistics] = []


class Statistics(Struct):
    model_stats: list[_ModelStatistics]

    def samples(self) -> Iterator[Sample]:
        for model in self.model_stats:
            labels = {"model": model.name, "version": model.version}
            yield f"{STATS_PREFIX}inference_count", labels, model.inference_count
            yield f"{STATS_PREFIX}execution_count", labels, model.execution_count
            for name, duration in model.inference_stats.items():
                yield f"{STATS_PREFIX}{name}_count", labels, duration.count
                yield f"{STATS_PREFIX}{name}_ns", labels, duration.ns
            for size in model.batch_stats:
                own = labels | {"size": str(size.batch_size)}
                yield SIZE_COUNT, own, size.compute_infer.count
                yield SIZE_NS, own, size.compute_input.ns + size.compute_infer.ns + size.compute_output.ns


class _Policy(Struct):
    decoupled: bool = False


class ModelConfig(Struct):
    """The part of a model's configuration that says who forms its batches."""

    platform: str = ""
    backend: str = ""
    model_transaction_policy: _Policy = field(default_factory=_Policy)

    @property
    def is_batched_by_triton(self) -> bool:
        """An ensemble's steps, and an LLM backend's engine, form batches that Triton does not count for the model."""
        is_engine = self.model_transaction_policy.decoupled or self.backend in ENGINE_BACKENDS
        return not is_engine and self.platform != "ensemble"
