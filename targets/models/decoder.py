"""Greedy decoding with a Llama, one batch at a time, on the fastest backend that passes its self-check."""

import sys
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from targets.keys import InputError
from targets.models import kv_cache
from targets.models.backends import self_check
from targets.models.backends.base import Backend
from targets.models.backends.plain import PlainBackend
from targets.models.device import DeviceTimer, Placement, reporting_out_of_memory
from targets.models.llama import Checkpoint, Llama
from targets.models.options import DecoderOptions
from targets.scheduling.work import ModelTraits, Output, Row, StepReport

CHECK_TOKENS = {"cuda": 300, "cpu": 20}
"""The length of the self-check's prompts. They span several key tiles on CUDA, and cross a block boundary on the
CPU."""


class Decoder:
    """A Llama model with its KV cache. It uses the plain backend until `warm_up` has verified a paged backend."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        kv_blocks: int | None,
        block_size: int,
        options: DecoderOptions | None = None,
        max_rows: int = 64,
    ) -> None:
        self._placement = placement
        self._options = options or DecoderOptions()
        self._max_rows = max_rows
        self._llama = llama = Llama(checkpoint, placement)
        if not kv_blocks:
            kv_blocks = -(-kv_cache.default_tokens(llama, placement, self._options.kv_memory_fraction) // block_size)
        self._check_tokens = min(CHECK_TOKENS.get(placement.device.type, CHECK_TOKENS["cpu"]), llama.max_context_tokens)
        # Allocate enough blocks for the self-check, even if the scheduler is given fewer.
        blocks = max(kv_blocks, self_check.blocks_needed(self._check_tokens, block_size))
        self._cache = kv_cache.KvCache(llama, blocks, block_size, placement)
        self._backend: Backend = PlainBackend(llama, self._cache, placement)
        self._timer = DeviceTimer(placement.device)
        self.last_step = StepReport()
        self.self_check_error: float | None = None
        self.traits = ModelTraits(
            kind="decoder",
            max_context_tokens=llama.max_context_tokens,
            vocabulary_size=llama.vocabulary_size,
            device=str(placement.device),
            gpu_uuid=placement.gpu_uuid,
            kv_blocks=kv_blocks,
            eos_tokens=checkpoint.eos_tokens,
            attention="plain",
        )

    @torch.inference_mode()
    def logits(self, rows: Sequence[Row]) -> tuple[list[Row], torch.Tensor]:
        """Return the rows, and the logits of each row's last token."""
        return list(rows), self._backend.prepare(rows).logits().clone()

    @torch.inference_mode()
    def run(self, rows: Sequence[Row]) -> list[Output]:
        self._placement.make_current()
        with reporting_out_of_memory():
            step = self._backend.prepare(rows)
            with self._timer:
                sampled = self._backend.sample(step.logits())
            next_tokens = sampled.tolist()  # This is the step's only transfer from the device.
        self.last_step = StepReport(self._timer.elapsed_ms(), step.graph_padding_tokens)
        return [
            Output(row.job.key, [token]) for row, token in zip(rows, next_tokens, strict=True) if row.job and row.yields
        ]

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Choose the backend, and run every kernel once so that no request pays for a first call.

        Call this before any request has run.
        """
        device, dtype, requested = self._placement.device, self._placement.dtype, self._options.attention
        has_paged = device.type == "cuda" or (device.type == "cpu" and dtype != torch.float16)
        if requested == "paged" and not has_paged:
            name = str(dtype).removeprefix("torch.")
            raise InputError(f"there is no paged attention for {name} on {device}: set attention=auto")
        failure = self._try_paged_backend() if has_paged and requested != "plain" else None
        if self.traits.attention == "paged":
            return  # The self-check has already run every warm-up shape.
        try:
            if failure:
                self._cache.clear()
            for rows in self._check_steps(self._backend.warm_up_shapes):
                self.run(rows)
        except RuntimeError as error:
            if not failure:
                raise
            # After some errors, such as a read out of bounds, CUDA runs nothing more in this process.
            raise InputError(f"{failure}, and left the device unusable: set attention=plain") from error
        if failure:
            print(f"warning: {failure}. The plain backend runs instead, and is slower.", file=sys.stderr, flush=True)
            self.traits = replace(self.traits, attention_failure=failure)

    def _try_paged_backend(self) -> str | None:
        """Switch to this device's paged backend if it passes the self-check. Otherwise return the reason for the
        failure."""
        try:
            paged = self._paged_backend()
            self.self_check_error = self_check.compare(paged, self._backend, self._check_steps(paged.warm_up_shapes))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            failure = f"paged attention failed its self-check ({type(error).__name__}: {cause})"
            if self._options.attention == "paged":
                raise InputError(f"{failure}: set attention=plain") from error
            return failure
        self._backend = paged
        self.traits = replace(self.traits, attention="paged")
        return None

    def _paged_backend(self) -> Backend:
        # Import a backend only when it is used, because Triton exists only on Linux and Numba is slow to import.
        if self._placement.device.type == "cuda":
            from targets.models.backends.cuda import CudaBackend, CudaGraphs

            capture = CudaGraphs() if self._options.cuda_graphs else None
            return CudaBackend(self._llama, self._cache, self._placement, self._max_rows, capture)

        from targets.models.backends.cpu import CpuBackend

        return CpuBackend(self._llama, self._cache, self._placement)

    def _check_steps(self, shapes: Sequence[tuple[int, int]]) -> list[list[Row]]:
        blocks, block_size = self._cache.scratch_block, self._cache.block_size
        return list(self_check.check_steps(self._check_tokens, self._llama.vocabulary_size, blocks, block_size, shapes))
