import os
import subprocess
import sys

import pytest

KILLED_AFTER_A_CHILD_READS = """
import os, signal, subprocess
from harness.traffic.spool import SpoolWriter
writer = SpoolWriter()
writer.add(b"a private prompt")
subprocess.run(["cat", writer.finish().path], check=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_killed_process_leaves_no_prompts_behind(tmp_path):
    command = [sys.executable, "-c", KILLED_AFTER_A_CHILD_READS]
    done = subprocess.run(command, env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True)
    assert done.stdout.startswith(b"a private prompt")
    assert not list(tmp_path.iterdir())
