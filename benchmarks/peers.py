"""Other load testers, given the same work: Poisson arrivals of 32-token completions, 64 tokens streamed or 1 whole."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

TOKENIZER = "distilbert/distilgpt2"


class Peer(NamedTuple):
    name: str
    command: Callable[[str, int, int, bool], list[str]]
    """Builds the command line from the URL, the rate, the duration in seconds and whether to stream."""
    median_ms: Callable[[Path, bool], float]
    """Reads the tool's result from its working folder: the median TTFT if it streamed, otherwise the median latency."""
    times_streams: bool = True


def _aiperf(url: str, rate: int, seconds: int, streamed: bool) -> list[str]:
    return f"""aiperf profile -m truth --tokenizer {TOKENIZER} --url {url} --endpoint-type completions
    {"--streaming --osl 64" if streamed else "--osl 1"} --isl 32 --request-rate {rate} --benchmark-duration {seconds}
    --ui-type none --no-gpu-telemetry --no-server-metrics --use-server-token-count""".split()


def _aiperf_median_ms(folder: Path, streamed: bool) -> float:
    report = json.loads(next(folder.rglob("profile_export_aiperf.json")).read_text())
    return float(report["time_to_first_token" if streamed else "request_latency"]["p50"])


def _guidellm(url: str, rate: int, seconds: int, streamed: bool) -> list[str]:
    return f"""guidellm run --profile kind=poisson,rate={rate} --constraint kind=max_duration,seconds={seconds}
    --backend kind=openai_http,target={url},model=truth,request_format=/v1/completions,stream={str(streamed).lower()}
    --tokenizer kind=hf_auto,model={TOKENIZER}
    --data kind=synthetic_text,prompt_tokens=32,output_tokens={64 if streamed else 1}""".split()


def _guidellm_median_ms(folder: Path, streamed: bool) -> float:
    metrics = json.loads(next(folder.rglob("benchmarks.json")).read_text())["benchmarks"][0]["metrics"]
    name, scale = ("time_to_first_token_ms", 1) if streamed else ("request_latency", 1000)
    return float(metrics[name]["successful"]["median"] * scale)


def _vllm(url: str, rate: int, seconds: int, streamed: bool) -> list[str]:
    """`vllm bench serve` always streams, so `streamed` only sets the output length."""
    return f"""vllm bench serve --backend openai --base-url {url} --model truth --tokenizer {TOKENIZER}
    --dataset-name random --random-input-len 32 --random-output-len {64 if streamed else 1} --request-rate {rate}
    --num-prompts {rate * seconds} --save-result --result-filename vllm.json""".split()


def _vllm_median_ms(folder: Path, streamed: bool) -> float:
    return float(json.loads((folder / "vllm.json").read_text())["median_ttft_ms"])


def _k6(url: str, rate: int, seconds: int, streamed: bool) -> list[str]:
    """k6 paces evenly, and times from the send. It cannot time a stream's tokens."""
    variables = [f"--env={name}={value}" for name, value in (("URL", url), ("RATE", rate), ("SECONDS", seconds))]
    return ["k6", "run", "--quiet", "--no-usage-report", *variables, str(Path(__file__).with_name("k6.js"))]


def _k6_median_ms(folder: Path, streamed: bool) -> float:
    return float(json.loads((folder / "k6.json").read_text())["http_req_duration"]["values"]["med"])


def installed_peers(streamed: bool) -> list[Peer]:
    known = [
        Peer("aiperf", _aiperf, _aiperf_median_ms),
        Peer("guidellm", _guidellm, _guidellm_median_ms),
        Peer("k6", _k6, _k6_median_ms, times_streams=False),
        Peer("vllm", _vllm, _vllm_median_ms),
    ]
    return [peer for peer in known if shutil.which(peer.name) and (peer.times_streams or not streamed)]
