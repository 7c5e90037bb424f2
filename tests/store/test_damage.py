"""A results folder that was changed after its run is refused, and not misread."""

import random
import shutil

import pytest

from harness.errors import InputError
from harness.store.folder import ResultsFolder
from tests.support.trials import evenly, manifest_of, trial


@pytest.fixture
def results(tmp_path):
    folder = ResultsFolder.create(tmp_path / "out", "run")
    folder.write_run(manifest_of("run"), [trial(evenly(0.01, 50), started_unix_s=1e9)])
    return folder


def test_any_flipped_bit_of_a_table_is_found(results):
    [path] = results.path.glob("trials/*/requests.parquet")
    whole, rng = path.read_bytes(), random.Random(0)
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"requests\.parquet is missing, cut short or damaged"):
            results.read_trials()


def test_a_copy_of_a_trial_is_refused_by_name(results):
    [folder] = results.trial_folders()
    shutil.copytree(folder.path, f"{folder.path} copy")
    with pytest.raises(InputError, match=r"measured1 copy.* hold the same trial"):
        results.read_trials()
