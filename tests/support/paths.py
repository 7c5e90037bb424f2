"""Files of the repository that tests read or run."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
TRUTH_SERVER = ROOT / "tests/support/truth_server.py"
