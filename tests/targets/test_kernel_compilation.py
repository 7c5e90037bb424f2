import json
import os
import subprocess
import sys
from collections import Counter

import pytest

pytestmark = pytest.mark.kernels
pytest.importorskip("triton", reason="Triton exists only on Linux")


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_for_ampere_and_hopper(capability):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert all(f".target sm_{capability}" in kernel["ptx"] for kernel in kernels)
    # Consumer GPUs since Ampere give a program at most 99 KiB of shared memory.
    assert max(kernel["shared_bytes"] for kernel in kernels) <= 99 * 1024
    # Each kernel compiles a fixed number of times for each of the three models. A recompilation for a new step size
    # would stall that step.
    counts = Counter(kernel["name"] for kernel in kernels)
    assert counts.pop("paged_attention") <= 3 * 3
    assert counts == {"rotate_and_cache": 3, "merge_splits": 3, "swiglu": 3, "rms_norm": 3, "argmax": 3}
