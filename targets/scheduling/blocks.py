"""Block allocation for a paged KV cache. The model owns the tensors that the block ids index."""

from targets.scheduling.work import Job


class BlockPool:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.blocks = blocks
        self.block_size = block_size
        self._free = list(reversed(range(blocks)))

    @property
    def used_fraction(self) -> float:
        return 1 - len(self._free) / self.blocks

    def grow(self, job: Job, tokens: int) -> bool:
        """Allocate blocks until the job can hold `tokens` tokens. If too few are free, take none and return False."""
        missing = -(-tokens // self.block_size) - len(job.block_table)
        if missing > len(self._free):
            return False
        for _ in range(missing):
            job.block_table.append(self._free.pop())
        return True

    def release(self, job: Job) -> None:
        self._free += reversed(job.block_table)
        job.block_table = []
