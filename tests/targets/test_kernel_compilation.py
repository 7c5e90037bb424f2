import json
import os
import subprocess
import sys
from collections import Counter

import pytest

pytest.importorskip("triton", reason="Triton exists only on Linux")


@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_for_ampere_and_hopper(capability):
    command = [sys.executable, "-m", "tests.support.compile_kernels", str(capability)]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)
    kernels = [json.loads(line) for line in output.splitlines()]
    assert all(f".target sm_{capability}" in kernel["ptx"] for kernel in kernels)
    # Consumer cards since Ampere give a program 99 KiB.
    assert max(kernel["shared_bytes"] for kernel in kernels) <= 99 * 1024
    # For each of the three models, no step's size causes a further compilation, which would stall that step.
    counts = Counter(kernel["name"] for kernel in kernels)
    assert counts.pop("paged_attention") <= 3 * 3
    assert counts == {"rotate_and_cache": 3, "merge_splits": 3, "swiglu": 3, "rms_norm": 3, "argmax": 3}
