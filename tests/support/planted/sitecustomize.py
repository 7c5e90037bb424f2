"""Plants a batching fault in the reference server's engine. Put this folder on PYTHONPATH, and set PLANTED_FAULT.

Each request that it strikes is named on a line of the file in PLANTED_LOG.
"""

import os
import random
import sys
from pathlib import Path

STRUCK_SHARE = float(os.environ.get("PLANTED_SHARE", "0.1"))


class Striker:
    """Chooses requests at random. If the fault cannot strike a chosen one, it strikes the next that it can."""

    def __init__(self, share):
        self._share, self._seen, self._owed = share, set(), 0
        self.struck = set()

    def choose(self, rows, candidates):
        """`candidates` are the rows that the fault could strike in this step. A request that is alone is spared."""
        if len(rows) < 2:
            self._seen.update(row.job.key for row in rows)
            return []
        for row in rows:
            if row.job.key not in self._seen:
                self._seen.add(row.job.key)
                self._owed += random.random() < self._share
        free = [row for row in candidates if row.job.key not in self.struck]
        chosen = random.sample(free, min(self._owed, len(free)))
        self._owed -= len(chosen)
        for row in chosen:
            self.note(row.job)
        return chosen

    def note(self, job):
        self.struck.add(job.key)
        with Path(os.environ["PLANTED_LOG"]).open("a") as log:
            print(job.request_id, file=log)


def swapped_rows():
    """Two requests get each other's output, in every step that they share from then on."""
    from targets.models.decoder import Decoder
    from targets.models.encoder import Encoder

    striker, partners = Striker(STRUCK_SHARE / 2), {}

    def swapping(run):
        def swapped(self, rows):
            outputs = run(self, rows)
            free = [row for row in rows if row.yields and row.job.key not in striker.struck]
            starting = [row for row in free if row.is_prefill]
            for row in striker.choose(rows, starting[:1] if len(free) > 1 else []):
                other = next(each for each in reversed(free) if each is not row)
                striker.note(other.job)
                partners.update({row.job.key: other.job.key, other.job.key: row.job.key})
            keys = {each.key for each in outputs}
            for each in outputs:
                if partners.get(each.key) in keys:
                    each.key = partners[each.key]
            return sorted(outputs, key=lambda each: [row.job.key for row in rows].index(each.key))

        return swapped

    return {Decoder: swapping(Decoder.run), Encoder: swapping(Encoder.run)}


def foreign_block():
    """Once a prompt is in the cache, one of its blocks is overwritten with one of another request's."""
    from targets.models.decoder import Decoder

    striker, run = Striker(STRUCK_SHARE), Decoder.run

    def corrupting(self, rows):
        outputs = run(self, rows)
        prefilled = [row for row in rows if row.yields]
        for row in striker.choose(rows, [row for row in prefilled if row.is_prefill and len(prefilled) > 1]):
            other = random.choice([each for each in prefilled if each is not row])
            own, foreign = (block_of(each.job, self._cache.block_size) for each in (row, other))
            for blocks in self._cache.layers:
                blocks.data[:, own] = blocks.data[:, foreign]
        return outputs

    def block_of(job, block_size):
        return random.choice(job.block_table[: job.prompt_tokens // block_size])

    return {Decoder: corrupting}


def missing_mask():
    """A row's padding is attended to, and pooled, as if it were text."""
    from targets.models.encoder import Encoder

    striker, run = Striker(STRUCK_SHARE), Encoder.run

    def unmasked(self, rows):
        from dataclasses import replace

        chosen = striker.choose(rows, [row for row in rows if row.width > row.tokens])
        rows = list(rows)
        for row in chosen:
            job = replace(row.job, tokens=row.job.tokens + [0] * (row.width - row.tokens))
            rows[rows.index(row)] = row._replace(job=job, tokens=row.width)
        return run(self, rows)

    return {Encoder: unmasked}


def lost_token():
    """A preempted request forgets the last token that it generated."""
    from targets.scheduling.scheduler import Scheduler

    striker, preempt = Striker(1), Scheduler._preempt

    def forgetting(self, job):
        preempt(self, job)
        if len(job.tokens) > job.prompt_tokens:
            job.tokens.pop()
            striker.note(job)

    Scheduler._preempt = forgetting
    return {}


def plant(fault):
    """The warm-up's requests are not real ones, so the fault starts with the engine's loop."""
    from targets.engine.loop import Engine

    run_forever = Engine.run_forever

    def with_fault(self):
        for model, run in fault().items():
            model.run = run
        run_forever(self)

    Engine.run_forever = with_fault


if "targets.engine" in sys.orig_argv and os.environ.get("PLANTED_FAULT"):
    plant(globals()[os.environ["PLANTED_FAULT"]])
