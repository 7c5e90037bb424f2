"""How often `--verify` fails a server with a planted fault, and a healthy one.

    python -m benchmarks.wrong_replies [--runs N] CASE...

A case is a name from `PLANTED`, `triton`, or the URL of a running server of a model that generates text.
`healthy-text` needs a CPU with bfloat16 instructions, or its requests time out.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import pandas as pd

from tests.support.commands import BENCH
from tests.support.planted import faulty_server
from tests.support.real_servers import triton

DECODER = "continuous:model=HuggingFaceTB/SmolLM2-135M-Instruct,threads=1"
ENCODER = "dynamic:model=sentence-transformers/all-MiniLM-L6-v2,threads=1,max_wait_ms=20"
SHORT, LONG = "--prompt-tokens 70-100 --output-tokens 16", "--prompt-tokens 450-550 --output-tokens 16"
SENTENCES = "--prompt-tokens 10-80"
PLANTED = {
    "swapped-text": (DECODER, "swapped_rows", SHORT),
    "swapped-embeddings": (ENCODER, "swapped_rows", SENTENCES),
    "missing-mask": (ENCODER, "missing_mask", SENTENCES),
    "foreign-block-short": (DECODER, "foreign_block", SHORT),
    "foreign-block-long": (DECODER, "foreign_block", LONG),
    "lost-token": (f"{DECODER},kv_blocks=96", "lost_token", SHORT),
    "healthy-text": (f"{DECODER},kv_blocks=96,dtype=bfloat16", None, SHORT),
    "healthy-text-float32": (f"{DECODER},kv_blocks=96", None, SHORT),
    "healthy-embeddings": (ENCODER, None, SENTENCES),
}


def measure(case: str, runs: int, folder: Path) -> None:
    log = folder / "struck.txt"
    log.write_text("")
    if case in PLANTED:
        mode, fault, lengths = PLANTED[case]
        with faulty_server(mode, fault, log) as url:
            repeat(case, [f"{url} {lengths}"] * runs, log)
    elif case == "triton":
        with triton() as urls:
            repeat(case, [f"{(urls.http, urls.grpc)[run % 2]}/v2/models/toy" for run in range(runs)], log)
    else:
        repeat(case, [f"{case} {SHORT}"] * runs, log)


def repeat(case: str, lines: list[str], log: Path) -> None:
    totals: Counter[str] = Counter()
    for seed, line in enumerate(lines):
        began_s = time.monotonic()
        out = Path(tempfile.mkdtemp(dir=log.parent))
        command = [BENCH, "run", *line.split(), "--verify", "--concurrency=16", "--requests=16", f"--seed={seed}"]
        done = subprocess.run([*command, "--json", "--out", out], capture_output=True, text=True)
        assert done.stdout, done.stderr
        summary = json.loads(done.stdout)
        replies = summary["results"][0]["replies"]
        checked_files = list(out.glob("trials/*-checked1/requests.parquet"))
        assert checked_files, f"no reply was checked, as {replies['unchecked_reason']}:\n{done.stderr}"
        sent = pd.concat(map(pd.read_parquet, checked_files))
        counts = {
            "runs": 1,
            "failed": summary["verdict"] == "fail",
            "sent": len(sent),
            "struck": int(sent.id.isin(log.read_text().split()).sum()),
            "checked": replies["checked"],
            "wrong": replies["wrong"],
            "foreign": replies["foreign"],
        }
        totals.update(counts)
        traits = [each["description"] for each in replies["traits"]]
        print(f"    {case}: {counts} {traits} in {time.monotonic() - began_s:.0f} s, {out.name}", flush=True)
    print(f"{case}: {dict(totals)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*PLANTED, "triton"])
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for each in arguments.cases:
            measure(each, arguments.runs, arguments.keep or Path(scratch))
