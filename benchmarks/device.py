"""Compare the modes on a real model on one device. Usage: device.py [DEVICE [MODEL]]; the default is cuda."""

import sys

from runs import bench, table

if __name__ == "__main__":
    device = sys.argv[1] if len(sys.argv) > 1 else "cuda"
    model = sys.argv[2] if len(sys.argv) > 2 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    results = bench(f"compare none dynamic continuous --device {device} --model {model} --ignore-eos --rounds 1")
    print(f"\n{results[0]['model']} on {results[0]['device']}")
    table(results, "peak_rps", "latency_ms.p50", "latency_ms.p99", "tpot_ms.p50", "batches.busy_fraction")
