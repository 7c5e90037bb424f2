"""`--prompts hf://...`, through the real huggingface_hub against a stand-in. The hub itself is never asked."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pandas as pd
import pytest

from harness.cli.commands import RUN
from harness.cli.config import read_config
from harness.errors import InputError
from tests.support.commands import bench, free_port, running
from tests.support.hub import TOKEN, Hub, prompts_of
from tests.support.mock_server import mock_server

CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: [main/test-*]}
- config_name: 2024
  data_dir: other
---
"""


def lines(*prompts):
    return "".join(json.dumps({"prompt": each}) + "\n" for each in prompts)


def parquet(*prompts):
    return pd.DataFrame({"question": prompts}).to_parquet()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    hub = Hub()
    shards = {"main/train-00001-of-00002.parquet": parquet("c"), "main/train-00000-of-00002.parquet": parquet("a", "b")}
    others = {"main/test-00000-of-00001.parquet": parquet("t"), "other/dev.csv": "prompt\nd\n"}
    hub.publish("o/card", {"README.md": CARD, **shards, **others})
    plain = {"test.jsonl": lines("t"), "train.jsonl": lines("a"), "dataset_infos.json": "{}", "contest.jsonl": ""}
    hub.publish("o/plain", plain)
    hub.publish("o/plain", {"data/rows.txt": "old\n"}, "v1")
    hub.publish("o/plain", {"default/train/0000.parquet": parquet("p")}, "refs/convert/parquet")
    hub.publish("o/gated", {"rows.jsonl": lines("g")})
    hub.gated.add("o/gated")
    hub.publish("o/audio", {"README.md": "No front matter.", "clips.tar": "x"})
    with mock_server(hub) as (url, _):
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        hub.environment = kept | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path_factory.mktemp("hub"))}
        yield hub


@pytest.fixture(scope="module")
def read(hub):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        with mock.patch.dict(os.environ, hub.environment, clear=True):
            assert child.submit(os.getenv, "HF_ENDPOINT").result() == hub.environment["HF_ENDPOINT"]
        yield lambda name, **options: child.submit(prompts_of, name, **options).result()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("o/card:config=main", "abc"),
        ("datasets/o/card:config=main,split=test", "t"),
        ("o/card:config=2024", "d"),
        ("o/card/main/train-00001-of-00002.parquet", "c"),
        ("o/card/main/t*-00000-*", "tab"),
        ("o/card/other", "d"),
        ("o/plain", "a"),
        ("o/plain:split=test", "t"),
        ("o/plain@v1", ["old"]),
        ("o/plain@refs/convert/parquet:config=default", "p"),
    ],
)
def test_a_name_gives_the_rows_of_one_config_split_and_revision(read, name, expected):
    texts, _, warnings = read(f"hf://{name}")
    assert (texts, warnings) == (list(expected), [])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("o/card", "it has the configs main, 2024: add one, as in :config=main"),
        ("o/card:config=mian", "no config 'mian', only main, 2024"),
        ("o/card:config=main,split=dev", "no split 'dev', only train, test"),
        ("o/card:subset=main", "subset"),
        ("o/card/main:split=test", "leave out config and split"),
        ("o/card/nowhere", "nowhere has no file"),
        ("o/plain@v9", "no such revision"),
        ("o/gated", "it is gated"),
        ("o/missing", "no such data set"),
        ("o/audio", "holds .*clips.tar"),
        ("alone", "write it as hf://OWNER/NAME"),
    ],
)
def test_what_cannot_be_read_says_why(read, name, cause):
    with pytest.raises(InputError, match=f"cannot use hf://{name}: .*{cause}"):
        read(f"hf://{name}")


def test_the_description_names_the_commit_and_columns_can_be_mapped(hub, read):
    commit = hub.publish("o/news", {"train.csv": "article,highlights\nlong,short\n"})
    texts, description, _ = read("hf://o/news", columns={"prompt": "article", "answer": "highlights"})
    assert (texts, description) == (["long"], f"Prompts from hf://o/news (split train, commit {commit})")


def test_empty_rows_are_skipped(hub, read):
    hub.publish("o/wiki", {"train.csv": "id,text\n1,\n2,first\n3, \n4,second\n"})
    assert read("hf://o/wiki")[0] == ["first", "second"]


def test_a_huge_data_set_is_never_fetched_whole(hub, read):
    hub.publish("o/many", {f"{number}.txt": f"{number}\n" * 30_000 for number in range(5)})
    texts, _, warnings = read("hf://o/many")
    assert texts == ["0"] * 30_000 + ["1"] * 20_000
    assert warnings == ["only the first 50,000 prompts of hf://o/many are used"]
    hub.publish("o/wide", {"small.txt": "a\n", "vast.txt": "b\n"})
    hub.sizes["vast.txt"] = 5 * 2**30
    assert read("hf://o/wide")[::2] == (["a"], ["only the first 1 prompts of hf://o/wide are used"])
    with pytest.raises(InputError, match=r"vast.txt has 5.0 GiB"):
        read("hf://o/wide/vast.txt")
    fetched = [each for each in hub.downloads if each.startswith(("o/many", "o/wide")) and each.endswith(".txt")]
    assert fetched == ["o/many/0.txt", "o/many/1.txt", "o/wide/small.txt"]


def test_the_cache_serves_while_the_hub_is_down(hub, read):
    before = read("hf://o/card:config=main")
    with mock.patch.object(hub, "is_down", True):
        assert read("hf://o/card:config=main") == before
        with pytest.raises(InputError, match="not in the cache, and the hub cannot be reached"):
            read("hf://o/never-read")


def test_a_config_file_does_not_take_the_name_for_a_path(tmp_path):
    (tmp_path / "bench.toml").write_text('prompts = "hf://o/card/main/rows.jsonl"')
    assert read_config(tmp_path / "bench.toml", RUN)[1] == {"prompts": "hf://o/card/main/rows.jsonl"}


@pytest.mark.load
def test_a_gated_data_set_reaches_a_remote_worker_that_has_no_hub_and_the_report_needs_none(hub, tmp_path):
    hub.publish("o/private", {"rows.jsonl": lines("Name a river.")})
    hub.gated.add("o/private")
    offline = hub.environment | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    master = f"--master 127.0.0.1:{free_port()}"
    with (
        mock_server({"/v1/embeddings": {"data": [{"index": 0, "embedding": [0.5]}]}}) as (url, seen),
        running(f"worker {master}", env=offline),
    ):
        flags = f"--model m --api embeddings --rate 20 --requests 4 --remote-workers 1 {master}"
        run = bench(f"run {url} --prompts hf://o/private {flags}", tmp_path, env=hub.environment | {"HF_TOKEN": TOKEN})
    assert run.result["requests"]["ok"] == 4
    assert all(b"Name a river." in each.body for each in seen if each.method == "POST")
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert bench("report out", tmp_path, env=offline).exit_code == run.exit_code
