"""Block allocation for a paged KV cache. The model owns the tensors that the block ids index."""

from array import array
from collections import OrderedDict
from hashlib import blake2b

from targets.scheduling.work import Job


class BlockPool:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.blocks = blocks
        self.block_size = block_size
        self._free = list(reversed(range(blocks)))

    @property
    def used_fraction(self) -> float:
        return 1 - len(self._free) / self.blocks

    def reuse_prefix(self, job: Job) -> None:
        """Give a job that has no blocks those that already hold the start of its tokens, if the pool keeps any."""

    def keep(self, job: Job) -> None:
        """Note the blocks that the job's last step filled, if the pool keeps them for other jobs."""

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


class PrefixCachingPool(BlockPool):
    """A pool that shares full blocks between jobs whose tokens start alike, as vLLM's automatic prefix caching does.

    A block that no job uses counts as free, but keeps its content until it is the least recently used one needed.
    """

    def __init__(self, blocks: int, block_size: int) -> None:
        super().__init__(blocks, block_size)
        self._users = [0] * blocks
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def used_fraction(self) -> float:
        return 1 - (len(self._free) + len(self._evictable)) / self.blocks

    def reuse_prefix(self, job: Job) -> None:
        # The last token is always computed, since it gives the next one. So no job ever writes to a shared block.
        for position in range((len(job.tokens) - 1) // self.block_size):
            block = self._block_of.get(self._hash(job, position))
            if block is None:
                break
            self._evictable.pop(block, None)
            self._users[block] += 1
            job.block_table.append(block)
        job.cached_tokens = len(job.block_table) * self.block_size

    def keep(self, job: Job) -> None:
        for position in reversed(range(min(job.cached_tokens // self.block_size, len(job.block_table)))):
            block = job.block_table[position]
            if block in self._hash_of:
                break
            self._hash_of[block] = key = self._hash(job, position)
            self._block_of.setdefault(key, block)

    def grow(self, job: Job, tokens: int) -> bool:
        held = len(job.block_table)
        missing = -(-tokens // self.block_size) - held
        if missing > len(self._free) + len(self._evictable):
            return False
        while len(self._free) < missing:
            block, _ = self._evictable.popitem(last=False)
            key = self._hash_of.pop(block)
            if self._block_of.get(key) == block:
                del self._block_of[key]
            self._free.append(block)
        super().grow(job, tokens)
        for block in job.block_table[held:]:
            self._users[block] = 1
        return True

    def release(self, job: Job) -> None:
        # The end of a sequence is evicted before its start, without which it could not be found.
        for block in reversed(job.block_table):
            self._users[block] -= 1
            if not self._users[block] and block in self._hash_of:
                self._evictable[block] = None
            elif not self._users[block]:
                self._free.append(block)
        job.block_table = []

    def _hash(self, job: Job, position: int) -> bytes:
        """The hash of the job's tokens up to the end of that block."""
        for done in range(len(job.block_hashes), position + 1):
            tokens = array("q", job.tokens[done * self.block_size : (done + 1) * self.block_size])
            previous = job.block_hashes[-1] if done else b""
            job.block_hashes.append(blake2b(previous + tokens.tobytes(), digest_size=16).digest())
        return job.block_hashes[position]
