"""Triton's request traces, converted to a batch log. The requests of one batch share the times of its computation."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from targets.batch_log import Batch, Visit


class _Timestamp(Struct, gc=False):
    name: str
    ns: int


class TraceEntry(Struct, gc=False):
    """A trace is spread over several entries with one `id`. A step of an ensemble has a `parent_id`."""

    id: int
    model_name: str | None = None
    request_id: str = ""
    parent_id: int | None = None
    timestamps: list[_Timestamp] = []


def batch_log_of(entries: Iterable[TraceEntry], inputs_per_request: int) -> tuple[list[Batch], list[Visit]]:
    """Traces do not name a model's instance, so each batch goes to the first worker that was free at its start."""
    heads: dict[int, TraceEntry] = {}
    times_s: defaultdict[int, dict[str, float]] = defaultdict(dict)
    for entry in entries:
        times_s[entry.id] |= {each.name: each.ns / 1e9 for each in entry.timestamps}
        if entry.model_name and not entry.parent_id:
            heads[entry.id] = entry
    members = defaultdict(list)
    visits = []
    for head in heads.values():
        own = times_s[head.id]
        if arrived_s := own.get("QUEUE_START"):
            end_s = own.get("COMPUTE_END")
            # A reply leaves before its batch is stamped as ended.
            output_s = end_s and min(end_s, own.get("INFER_RESPONSE_COMPLETE", end_s))
            visit = Visit(id=head.request_id, arrived_s=arrived_s, last_output_s=output_s, model=head.model_name)
            visit.outcome = "ok" if end_s else "not_computed"
            visits.append(visit)
            start_s = own.get("COMPUTE_START")
            if start_s and end_s:
                members[start_s, end_s, head.model_name].append(visit)
    batches: list[Batch] = []
    free_s: dict[tuple[str | None, int], float] = {}
    for (start_s, end_s, model), served in sorted(members.items()):
        idle = (key for key, at_s in free_s.items() if key[0] == model and at_s <= start_s)
        instance = next(idle, (model, len(free_s)))
        free_s[instance] = end_s
        for visit in served:
            visit.worker = instance[1]
        names = [visit.id for visit in served for _ in range(inputs_per_request)]
        batches.append(Batch(start_s=start_s, end_s=end_s, requests=names, worker=instance[1], model=model))
    return batches, visits
