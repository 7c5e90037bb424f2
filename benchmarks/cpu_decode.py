"""The time of a decode step on a CPU, beside other servers'. Usage: cpu_decode.py [--vllm PYTHON] [--gguf FILE] ...

Every server runs SmolLM2-135M-Instruct in float32, with a float32 KV cache unless its name says otherwise, on one
thread of the same core. Each is sent the same prompts as streams. Once all of them are decoding, the servers take
turns while the others are stopped by a signal, so a slow spell of the machine hits all alike. A step's time is the
gap between the tokens of a stream.
"""

import argparse
import json
import os
import random
import shlex
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import httpx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPOSITORY = Path(__file__).parent.parent
PROMPT_TOKENS, OUTPUT_TOKENS, MAX_STREAMS = 1024, 250, 16
TURNS, STEPS_PER_TURN = 10, 8
TIMEOUT_S = 900
LLAMA_CPP_VARIANTS = {
    # At this context its flash attention, which is the default, is several times as slow on a CPU.
    "llama.cpp without flash attention": "--cache-type-k f32 --cache-type-v f32 --flash-attn off",
    "llama.cpp with its defaults, and a float16 cache": "",
}


class Server:
    def __init__(self, url: str, process_group: int) -> None:
        self.url, self._process_group = url, process_group
        self.streams: list[list[tuple[float, str]]] = []
        """The arrival time and text of each token so far, for each stream."""

    @contextmanager
    def turn(self) -> Iterator[None]:
        os.killpg(self._process_group, signal.SIGCONT)
        yield
        os.killpg(self._process_group, signal.SIGSTOP)

    def start_streams(self, prompts: list[list[int]]) -> None:
        self.streams = [[] for _ in prompts]
        for prompt, tokens in zip(prompts, self.streams, strict=True):
            threading.Thread(target=self._stream, args=(prompt, tokens), daemon=True).start()
        wait_until(lambda: all(self.streams))

    def step_ms(self) -> float:
        """Return the median token gap over several steps. The first is skipped, as SIGSTOP may have stretched it."""
        starts = [len(tokens) + 1 for tokens in self.streams]
        wait_until(lambda: len(self.streams[0]) > starts[0] + STEPS_PER_TURN)
        stamps_s = [[at_s for at_s, _ in tokens[start:]] for start, tokens in zip(starts, self.streams, strict=True)]
        return 1000 * statistics.median(later - at_s for each in stamps_s for at_s, later in pairwise(each))

    def _stream(self, prompt: list[int], tokens: list[tuple[float, str]]) -> None:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
        request = httpx.stream("POST", f"{self.url}/v1/completions", json=body | {"stream": True}, timeout=None)
        with suppress(httpx.TransportError), request as reply:  # The server is killed before the stream ends.
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    tokens.append((time.perf_counter(), json.loads(line[6:])["choices"][0]["text"]))


def wait_until(condition: Callable[[], bool]) -> None:
    deadline_s = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline_s:
            sys.exit(f"A server made no progress in {TIMEOUT_S} s.")
        time.sleep(0.01)


@contextmanager
def started(command: str, core: int) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    arguments = ["taskset", "-c", str(core), "env", *shlex.split(command.replace("{port}", str(port)))]
    process = subprocess.Popen(arguments, stdout=sys.stderr, start_new_session=True)
    server = Server(f"http://127.0.0.1:{port}", process.pid)

    def is_ready() -> bool:
        if process.poll() is not None:
            sys.exit(f"This server ended before it was ready: {command}")
        with suppress(httpx.TransportError):
            return httpx.get(f"{server.url}/health").is_success
        return False

    try:
        with server.turn():
            wait_until(is_ready)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def commands(options: argparse.Namespace, release_folder: str, core: int) -> dict[str, str]:
    context = PROMPT_TOKENS + OUTPUT_TOKENS + 6
    mode = f"continuous:model={MODEL},threads=1,kv_blocks={MAX_STREAMS * context // 16}"
    serve = f"{sys.executable} -P -c 'from harness.cli.main import main; main()' serve {mode} --port {{port}}"
    found = {"batchlens": serve}
    if options.release:
        archive = subprocess.check_output(["git", "archive", options.release], cwd=REPOSITORY)
        subprocess.run(["tar", "-x", "-C", release_folder], input=archive, check=True)
        found[f"batchlens at {options.release}"] = f"PYTHONPATH={release_folder} {serve}"
    for name, flags in LLAMA_CPP_VARIANTS.items() if options.gguf else ():
        found[name] = f"""{REPOSITORY}/.servers/llama/bin/llama-server
        --model {options.gguf} --host 127.0.0.1 --port {{port}} --threads 1 --parallel {MAX_STREAMS} --cache-ram 0
        --ctx-size {MAX_STREAMS * context} {flags}"""
    if options.vllm:
        found["vLLM"] = f"""VLLM_NO_USAGE_STATS=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_CPU_KVCACHE_SPACE=2
        VLLM_CPU_OMP_THREADS_BIND={core} {options.vllm} -m vllm.entrypoints.openai.api_server --model {MODEL}
        --host 127.0.0.1 --port {{port}} --dtype float32 --max-model-len {context} --max-num-seqs {MAX_STREAMS}
"""
    return found


def measure(options: argparse.Namespace) -> None:
    own_core, server_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {own_core})
    prompts = [random.Random(seed).choices(range(1000, 20_000), k=PROMPT_TOKENS) for seed in range(options.batch)]
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        named = commands(options, folder, server_core)
        servers = {name: stack.enter_context(started(command, server_core)) for name, command in named.items()}
        for server in servers.values():
            with server.turn():
                server.start_streams(prompts)
        times_ms: dict[str, list[float]] = {name: [] for name in servers}
        for turn in range(TURNS):
            for name in reversed(servers) if turn % 2 else servers:
                with servers[name].turn():
                    times_ms[name].append(servers[name].step_ms())

    texts = {
        name: ["".join(text for _, text in each)[:100] for each in server.streams] for name, server in servers.items()
    }
    print(f"\nBatch {options.batch}\n\n| server | step, ms | ratio: median (range) | same first 100 characters |")
    print("|---|--:|--:|--:|")
    for name, times in times_ms.items():
        ratios = [theirs / ours for theirs, ours in zip(times, times_ms["batchlens"], strict=True)]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        same = sum(theirs == ours for theirs, ours in zip(texts[name], texts["batchlens"], strict=True))
        print(f"| {name} | {statistics.median(times):.0f} | {spread} | {same} of {options.batch} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=MAX_STREAMS, choices=range(1, MAX_STREAMS + 1), metavar="N")
    parser.add_argument("--release", metavar="COMMIT", help="also run batchlens as it was at this commit")
    parser.add_argument("--gguf", metavar="FILE", help="also run llama.cpp, on this file from to_gguf.py")
    parser.add_argument("--vllm", metavar="PYTHON", help="also run vLLM, from this interpreter's environment")
    measure(parser.parse_args())
