"""From a server's scrapes to the common fields, through the real scraper."""

import json
from pathlib import Path

import pandas as pd
import pytest
from msgspec.structs import replace
from pytest import approx

from harness.analysis.digest import Digest
from harness.analysis.evidence import Evidence
from harness.analysis.timeline import over_the_run
from harness.apis.base import Response
from harness.apis.endpoint import Endpoint
from harness.endpoints import metrics as scraper
from harness.endpoints.client import ControlClient
from harness.endpoints.metrics import find_metrics
from harness.errors import InputError, NoResponse
from harness.report import terminal
from harness.report.answer import answer_of
from harness.servers.catalog import built_in_tables, read_metrics_table, usual_metrics_paths
from harness.store.folder import ResultsFolder
from harness.store.records import Scrapes
from harness.traffic.timing import Timing
from tests.support.commands import bench, serving
from tests.support.replies import vllm
from tests.support.trials import evenly, manifest_of, summary_of, trial


class Scripted(ControlClient):
    def request(self, place, method="GET", timeout_s=0, json=None):
        if (text := self.answers.get(place)) is None:
            raise NoResponse
        return Response(200, text.encode())


@pytest.fixture
def scraped(tmp_path, monkeypatch):
    def summarize(*replicas, stats=None, table=None, model="m", times_s=None, timing=None, **fields):
        """Summarise each replica's scrapes.

        By default the first is before the window, the last after, the rest inside.
        """
        scripts = {f"/metrics{n}": texts for n, texts in enumerate(replicas)} | ({"/stats": stats} if stats else {})
        count = len(stats or replicas[0])
        client = Scripted(Endpoint(origin=""))
        client.answers = {place: texts[-1] for place, texts in scripts.items()}
        found = find_metrics(
            client, [place for place in scripts if place != "/stats"], [], ["/stats"] * bool(stats), table
        )
        made = scraper.Scraper(client, found, tmp_path / "metrics.jsonl")
        for number, at_s in enumerate(times_s or [-1, *range(1, count - 1), 11]):
            client.answers = {place: texts[number] for place, texts in scripts.items()}
            monkeypatch.setattr(scraper, "time", lambda at_s=at_s: at_s)
            made.scrape()
        metrics = pd.read_json(tmp_path / "metrics.jsonl", lines=True, precise_float=True)
        (tmp_path / "metrics.jsonl").unlink()
        records = evenly(0.05, count=100, model=model, **fields)
        return summary_of(trial(records, metrics=metrics, scrapes=made.scrapes, timing=timing or Timing(0, 10, 0)))

    return summarize


def result_of(summary):
    [result] = summary.results
    return result, result.batches, {problem.code for problem in result.problems}


def recorded(shared_data, pattern, *moments):
    return [(shared_data / "servers" / pattern.format(moment)).read_text() for moment in moments]


def test_vllm_as_recorded(shared_data, scraped):
    result, batches, _ = result_of(
        scraped(recorded(shared_data, "vllm/metrics_{}.txt", "before", "during", "after"), model="smol")
    )
    assert batches.server == "vLLM"
    assert batches.mean_size == approx(3.92, abs=0.005)
    assert batches.queue_depth_mean == 4
    assert batches.queue_ms == approx(16_919.8 / 12, rel=1e-4)
    assert batches.compute_ms == approx(27_781.4 / 12, rel=1e-4)
    assert batches.kv_used_fraction == approx(0.0221, abs=1e-4)
    assert batches.preemptions == 0
    assert batches.prefix_cache_hit_fraction == 0
    assert result.tail_ms is None
    assert result.reported_tail_ms is None
    assert batches.joined_fraction is None
    assert batches.padding_ratio is None


def test_vllm_on_a_gpu_as_recorded(shared_data, scraped):
    [text] = recorded(shared_data, "vllm_0.29_metrics_excerpt.txt", "")
    _, batches, _ = result_of(scraped([vllm(0, 0, model="qwen2.5-1.5b"), text], model="qwen2.5-1.5b"))
    assert batches.mean_size == approx(584 / 137)
    assert batches.prefix_cache_hit_fraction == approx(432 / 530)


def test_the_vllm_table_names_only_series_that_it_has(shared_data):
    [text] = recorded(shared_data, "vllm_0.26_metric_families.txt", "")
    families = {line.split()[0] for line in text.splitlines()}
    ours = {name.removesuffix("_sum").removesuffix("_count") for name in built_in_tables()["vllm"].series_names()}
    of_older_releases = {"vllm:gpu_cache_usage_perc"}
    of_speculation = {"vllm:spec_decode_num_accepted_tokens_total", "vllm:spec_decode_num_drafts_total"}
    assert ours - families == {*of_older_releases, *of_speculation, "python_info"}


def test_llama_cpp_as_recorded_and_the_report_says_what_it_lacks(shared_data, scraped):
    summary = scraped(recorded(shared_data, "llama/metrics_{}.txt", "before", "during", "after"))
    _, batches, _ = result_of(summary)
    assert batches.mean_size == approx(3.99, abs=0.005)
    assert batches.queue_depth_mean == 4
    assert batches.preemptions is None
    assert "Not exposed: queue wait, compute time, KV use, preemptions" in " ".join(
        terminal.render(answer_of(summary, manifest_of("run")), Path(), 80).split()
    )


@pytest.mark.parametrize("with_metrics", [True, False])
def test_triton_as_recorded(shared_data, scraped, with_metrics):
    metrics, stats = (
        recorded(shared_data, f"triton/{name}", "before", "after")
        for name in ("metrics_n100c4x3_{}.txt", "stats_n100c4x3_{}.json")
    )
    _, batches, _ = result_of(scraped(*[metrics] * with_metrics, stats=stats, model="toy"))
    assert batches.mean_size == 12
    assert batches.median_size == 12
    assert batches.size_counts == {12: 25}
    assert batches.queue_ms == approx(1.882, rel=1e-3)
    assert batches.compute_ms == approx(16.93, rel=1e-3)


def test_triton_with_idle_models_beside_ours(shared_data, scraped):
    [text] = recorded(shared_data, "triton_metrics_excerpt.txt", "")
    start = 'nv_inference_count{model="densenet_onnx",version="1"} 0\n'
    assert result_of(scraped([start, text], model="densenet_onnx"))[1].mean_size == 1
    assert result_of(scraped([start, text], model="simple"))[1].mean_size is None


def test_torchserve_as_recorded(shared_data, scraped):
    [text] = recorded(shared_data, "torchserve_metrics.txt", "")
    _, batches, _ = result_of(scraped(["# TYPE ts_inference_requests_total counter\n", text], model="resnet18"))
    assert batches.queue_ms == approx(0.36521 / 3)
    assert batches.compute_ms == approx((290.371129 - 0.36521) / 3)
    assert batches.mean_size is None
    assert batches.queue_depth_mean is None


@pytest.mark.parametrize(
    ("series", "size"),
    [
        ({"te_batch_next_size_sum": 60, "te_batch_next_size_count": 25, 'te_batch_next_tokens_bucket{le="1"}': 15}, 6),
        (
            {
                "tgi_request_generated_tokens_sum": 90,
                'tgi_batch_inference_count{method="decode"}': 27,
                'tgi_batch_inference_count{method="prefill"}': 3,
            },
            3,
        ),
        ({"tgi_batch_current_size": 5, "tgi_batch_next_size_sum": 1, "tgi_batch_next_size_count": 1}, 5),
        (
            {
                'sglang:realtime_tokens_total{mode="decode"}': 80,
                'sglang:realtime_tokens_total{mode="prefill_compute"}': 999,
                'sglang:cuda_graph_passes_total{mode="decode_none"}': 10,
                'sglang:cuda_graph_passes_total{mode="prefill_none"}': 7,
            },
            8,
        ),
        (
            {
                ":tensorflow:serving:batching_session:processed_batch_size_sum{}": 40,
                ":tensorflow:serving:batching_session:processed_batch_size_count{}": 10,
            },
            4,
        ),
    ],
)
def test_tables_written_from_specifications(scraped, series, size):
    before, after = ("".join(f"{name} {value * factor}\n" for name, value in series.items()) for factor in (0, 1))
    assert result_of(scraped([before, before, after, after]))[1].mean_size == size


def test_only_the_window_counts(scraped):
    texts = [vllm(0, 0, 99), vllm(100, 100, 99), vllm(300, 150, 2), vllm(500, 200, 4), vllm(600, 300, 99)]
    _, batches, _ = result_of(scraped(texts, times_s=[-5, -0.1, 5, 9.9, 15], timing=Timing(5, 10, 5)))
    assert batches.mean_size == 4
    assert batches.queue_depth_mean == 3
    assert batches.queue_depth_max == 4


def test_other_models_are_left_out_and_replicas_are_pooled(scraped):
    first = [
        vllm(tokens, steps, 3) + vllm(9 * tokens, steps, 50, "other") for tokens, steps in ((0, 0), (10, 5), (20, 10))
    ]
    _, batches, _ = result_of(scraped(first, [vllm(1000, 1000), vllm(1090, 1015, 4), vllm(1180, 1030)]))
    assert batches.mean_size == 5
    assert batches.queue_depth_mean == 7


def test_a_reset_or_a_failed_scrape_is_tolerated_and_reported(scraped):
    _, batches, problems = result_of(
        scraped([vllm(900, 900), vllm(940, 910), None, 'vllm:generation_tokens_total{a="', vllm(7, 5), vllm(47, 15)])
    )
    assert batches.mean_size == 4
    assert problems == {"metrics_reset", "metrics_gap"}


@pytest.mark.parametrize("tokens", [(10, 900, 20, 910, 30), (10, 20, 900, 30, 40), (900, 910, 20, 920, 930)])
def test_replicas_behind_one_address_give_no_figure(scraped, tokens):
    _, batches, problems = result_of(scraped([vllm(count, count // 5) for count in tokens]))
    assert batches.mean_size is None
    assert problems == {"metrics_unstable"}


def test_a_series_that_misses_a_scrape_does_not_start_over(scraped):
    _, batches, problems = result_of(scraped([vllm(9000, 10), vllm("NaN", 20), vllm(9080, 30)]))
    assert batches.mean_size == 4
    assert problems == set()


def test_steps_that_generate_nothing_give_no_size_and_another_models_name_is_reported(scraped):
    _, batches, problems = result_of(scraped([vllm(0, 10), vllm(0, 20)], model="ours"))
    assert batches.mean_size is None
    assert problems == {"metrics_other_model"}


def test_six_digits_cannot_show_a_short_window_of_an_old_llama_cpp(scraped):
    texts = [
        f"llamacpp:n_decode_total {steps}\nllamacpp:n_busy_slots_per_decode {mean}\n"
        for steps, mean in ((5e7, 2), (5.0001e7, 2.00004))
    ]
    assert result_of(scraped(texts))[1].mean_size is None


def test_times_in_replies_split_the_tail_but_do_not_count_as_joined():
    [result] = summary_of(
        trial(
            evenly(
                lambda n: 0.2 if n % 20 else 1, server_queue_ms=lambda n: 0 if n % 20 else 800, server_compute_ms=190
            )
        )
    ).results
    assert result.tail_ms is None
    assert result.batches.source == "replies"
    assert result.batches.queue_ms == 40
    assert result.batches.mean_size is None
    assert result.reported_tail_ms.queue == approx(800)
    assert result.reported_tail_ms.other == approx(10)


def test_a_user_can_extend_a_table_or_write_one(scraped, tmp_path):
    (tmp_path / "a.toml").write_text(
        "extends = 'vllm'\nfields.kv_used_fraction = [{gauge = 'my_kv{pool=\"a\"}', scale = 0.01}]"
    )
    (tmp_path / "b.toml").write_text("fields.queue_depth = [{gauge = 'my_kv'}]")
    texts = [vllm(6 * n, n) + 'my_kv{pool="a"} 40\nmy_kv{pool="b"} 2\n' for n in range(3)]
    extended, own = (
        result_of(scraped(texts, table=read_metrics_table(tmp_path / name)))[1] for name in ("a.toml", "b.toml")
    )
    assert extended.mean_size == 6
    assert extended.kv_used_fraction == 0.4
    assert own.server == "b"
    assert own.queue_depth_mean == 42
    assert own.mean_size is None


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("extends = 'vlm'", "did you mean 'vllm'"),
        ("fields.mean_size = [{increase = ['a b'], per = ['c']}]", "not a series"),
        ("fields.mean_size = [{increase = ['a']}]", "needs a gauge, or a per"),
        ("fields.size = []", "size"),
        ("", "defines no field"),
    ],
)
def test_a_bad_table_names_its_cause(tmp_path, content, words):
    (tmp_path / "t.toml").write_text(content)
    with pytest.raises(InputError, match=words):
        read_metrics_table(tmp_path / "t.toml")


def growing(counters, gauges=()):
    """Four scrapes, over which the counters grow from 0 to these values."""
    return [
        "".join(
            f"{name} {value}\n"
            for name, value in [*((name, value * share) for name, value in counters.items()), *dict(gauges).items()]
        )
        for share in (0, 0, 1, 1)
    ]


@pytest.mark.parametrize("dp_ranks", [1, 4])
@pytest.mark.parametrize("every_rank_reports", [False, True])
def test_sglang_adds_up_only_its_data_parallel_ranks_and_no_total_to_its_parts(scraped, dp_ranks, every_rank_reports):
    counters, gauges = {}, {}
    for rank in range(4 * dp_ranks):
        labels = f'dp_rank="{rank // 4}",tp_rank="{rank}"'
        counters[f'sglang:cuda_graph_passes_total{{{labels},mode="decode_none"}}'] = 10
        counters[f"sglang:num_retracted_requests_total{{{labels}}}"] = 3
        if every_rank_reports or not rank % 4:
            counters[f'sglang:realtime_tokens_total{{{labels},mode="decode"}}'] = 320
            gauges |= {
                f'sglang:num_queue_reqs{{{labels},priority="{name}"}}': n for name, n in (("", 10), (0, 4), (1, 6))
            }
    _, batches, _ = result_of(scraped(growing(counters, gauges)))
    assert batches.mean_size == 32
    assert batches.queue_depth_mean == 10 * dp_ranks
    assert batches.preemptions == 3 * dp_ranks


def test_vllm_with_several_engines_does_not_count_each_api_servers_share_as_a_step(scraped):
    counters = {
        f'vllm:{name}{{engine="{n}"}}': value
        for n in range(4)
        for name, value in (("generation_tokens_total", 320), ("iteration_tokens_total_count", 40))
    }
    gauges = {f'vllm:num_requests_running{{engine="{n}"}}': 32 for n in range(4)}
    assert result_of(scraped(growing(counters, gauges), output_tokens=200))[1].mean_size == 32


def test_tf_servings_input_size_is_not_a_batch_size(scraped):
    counts = {
        "input_batch_size_sum": 80,
        "input_batch_size_count": 80,
        "processed_batch_size_sum": 80,
        "processed_batch_size_count": 10,
    }
    texts = growing({f":tensorflow:serving:batching_session:{name}": value for name, value in counts.items()})
    assert result_of(scraped(texts))[1].mean_size == 8


def test_torchserves_times_are_divided_by_the_requests_that_ran(scraped):
    counters = {
        "ts_inference_requests_total": 100,
        'Requests5XX{Level="Host",}': 50,
        "ts_queue_latency_microseconds": 50e6,
        "ts_inference_latency_microseconds": 51e6,
    }
    _, batches, _ = result_of(scraped(growing(counters)))
    assert batches.queue_ms == approx(1000)
    assert batches.compute_ms == approx(20)


def test_teis_exact_metrics_win_over_its_headers_of_whole_milliseconds(scraped):
    texts = growing({"te_request_queue_duration_sum": 0.09, "te_request_queue_duration_count": 100})
    _, batches, _ = result_of(scraped(texts, server_queue_ms=0, server_compute_ms=3))
    assert batches.queue_ms == approx(0.9)
    assert batches.compute_ms == 3


def series(prefix, labels="", **values):
    return {f"{prefix}{name}{{{labels}}}": value for name, value in values.items()}


def speculating_vllm(is_current):
    """One request at a time, of 17 tokens: one from the prefill, five steps of three, and one that is cut to one."""
    counters = series(
        "vllm:",
        generation_tokens_total=170 if is_current else 160,
        iteration_tokens_total_count=70 if is_current else 60,
        spec_decode_num_drafts_total=60 if is_current else 50,
        spec_decode_num_accepted_tokens_total=120 if is_current else 100,
    )
    if not is_current:  # With no count of gaps, the requests here have 16 tokens.
        return growing(counters)
    counters |= series("vllm:", time_to_first_token_seconds_count=10, inter_token_latency_seconds_count=60)
    return growing(counters, {"python_info": 1})


SGLANG_STEPS = {
    'sglang:realtime_tokens_total{mode="decode"}': 150,
    'sglang:cuda_graph_passes_total{mode="decode_none"}': 50,
}
SPECULATING = {
    "vLLM": speculating_vllm(is_current=True),
    "older vLLM": speculating_vllm(is_current=False),
    "SGLang": growing(SGLANG_STEPS | {"sglang:realtime_spec_verify_calls_total": 50}),
    "older SGLang": growing(SGLANG_STEPS, series("sglang:", spec_accept_length=3, num_running_reqs=1)),
    "TGI": growing(
        series(
            "tgi_",
            request_generated_tokens_sum=160,
            request_generated_tokens_count=10,
            batch_inference_count=60,
            request_skipped_tokens_count=60,
            request_skipped_tokens_sum=100,
        )
    ),
    "llama.cpp": growing(
        series(
            "llamacpp:", n_decode_total=60, spec_decode_num_drafts_total=50, spec_decode_num_accepted_tokens_total=100
        ),
        {"llamacpp:n_busy_slots_per_decode": 1},
    ),
    "TensorRT-LLM": growing({}, series("trtllm_", num_scheduled_requests=1, spec_decode_acceptance_length=3)),
}


@pytest.mark.parametrize("server", SPECULATING)
def test_three_tokens_a_step_for_one_request_are_a_batch_of_one(scraped, server):
    summary = scraped(SPECULATING[server])
    _, batches, _ = result_of(summary)
    assert batches.mean_size == approx(1)
    assert batches.acceptance_length == approx(3)
    assert "acceptance length 3.0 tokens" in " ".join(
        terminal.render(answer_of(summary, manifest_of("run")), Path(), 80).split()
    )


def test_a_server_that_does_not_speculate_has_no_acceptance_length(shared_data, scraped):
    texts = recorded(shared_data, "vllm/metrics_{}.txt", "before", "during", "after")
    tgi = growing(series("tgi_", request_skipped_tokens_count=60, request_skipped_tokens_sum=0))
    assert result_of(scraped(texts, model="smol"))[1].acceptance_length is None
    assert result_of(scraped(tgi))[1].acceptance_length is None


def vllm_scrapes(running, counts_of_a_step, extra=""):
    """Between two scrapes, there are 100 steps of the size that the later one shows."""
    texts = []
    for number in range(len(running)):
        tokens = 100 * sum(running[1 : number + 1])
        own = series(
            "vllm:",
            generation_tokens_total=tokens,
            time_to_first_token_seconds_count=0,
            inter_token_latency_seconds_count=tokens,
            iteration_tokens_total_count=100 * sum(map(counts_of_a_step, running[1 : number + 1])),
            num_requests_running=running[number],
        )
        texts.append(extra + "".join(f"{name} {value}\n" for name, value in own.items()))
    return texts


@pytest.mark.parametrize(("running", "size"), [([16] * 8, 16), ([0, 2, 12, 2, 12, 2, 12, 0], None)])
def test_four_api_servers_do_not_divide_vllms_batch(scraped, running, size):
    texts = vllm_scrapes(running, lambda batch: min(batch, 4))
    assert result_of(scraped(texts, output_tokens=200))[1].mean_size == size


def test_vllms_gauge_gives_no_batch_size_for_replies_so_short_that_it_reads_low(scraped):
    texts = vllm_scrapes([16] * 8, lambda batch: min(batch, 4))
    assert result_of(scraped(texts, output_tokens=12))[1].mean_size is None


def test_one_api_servers_counters_are_exact_whatever_its_gauge_shows(scraped):
    texts = vllm_scrapes([0, 2, 2, 2, 2, 2, 2, 30], lambda batch: 1, "python_info 1\n")
    assert result_of(scraped(texts))[1].mean_size == 6


def test_sglangs_counters_are_zero_until_their_first_event(scraped):
    _, batches, _ = result_of(scraped(growing({"sglang:prompt_tokens_total": 800})))
    assert batches.preemptions == 0
    assert batches.prefix_cache_hit_fraction == 0


def test_trtllm_serve_is_found_at_its_own_path_and_read(scraped):
    counters = series(
        "trtllm_",
        'model_name="m"',
        request_queue_time_seconds_sum=2,
        request_queue_time_seconds_count=100,
        request_inference_time_seconds_sum=30,
        request_inference_time_seconds_count=100,
        prompt_tokens_total=800,
        prompt_cached_tokens_total=200,
    )
    gauges = series("trtllm_", num_scheduled_requests=6, num_requests_waiting=2, kv_cache_utilization=0.5)
    texts = growing(counters, gauges)
    client = Scripted(Endpoint(origin=""))
    client.answers = {"/metrics": "[]", "/prometheus/metrics": texts[0]}
    assert find_metrics(client, [], usual_metrics_paths("", "chat"), [], None).urls == ["/prometheus/metrics"]
    _, batches, _ = result_of(scraped(texts))
    assert (batches.mean_size, batches.queue_depth_mean, batches.kv_used_fraction) == (6, 2, 0.5)
    assert (batches.queue_ms, batches.compute_ms, batches.prefix_cache_hit_fraction) == approx((20, 300, 0.25))


@pytest.mark.load
def test_the_reference_servers_own_metrics_give_the_batches_of_its_log(tmp_path):
    with serving("continuous:model=synthetic-decoder,max_num_seqs=3") as url:
        run = bench(f"run {url} -p steady --concurrency 5 --requests 30 --metrics-url {url}/metrics", tmp_path)
    assert run.exit_code == 0, run.stderr
    [stored] = ResultsFolder(run.folder).read_trials().values()
    without_log = Digest(replace(stored.info, target="a", profile="p"), stored.records, metrics=stored.metrics)
    assert result_of(summary_of(without_log))[1].mean_size == approx(stored.batch_sizes.mean())


def test_another_models_figures_are_not_shown(scraped):
    _, batches, problems = result_of(scraped([vllm(80 * n, 10 * n, 5, "other") for n in range(4)], model="ours"))
    assert (batches.mean_size, batches.queue_depth_mean) == (None, None)
    assert problems == {"metrics_other_model"}


def test_a_table_with_no_model_label_reads_an_alias(scraped, tmp_path):
    (tmp_path / "t.toml").write_text("extends = 'vllm'\nmodel_label = ''")
    texts = [vllm(80 * n, 10 * n, 5, "other") for n in range(4)]
    assert result_of(scraped(texts, model="ours", table=read_metrics_table(tmp_path / "t.toml")))[1].mean_size == 8


def test_replicas_behind_one_address_give_no_gauge_either(scraped):
    """Five wait at each of two replicas, so the depth is not the five that each scrape shows."""
    _, batches, _ = result_of(scraped([vllm(count, count // 5, 5) for count in (10, 900, 20, 910, 30)]))
    assert batches.queue_depth_mean is None


def test_scrapes_that_fail_while_the_server_is_busy_leave_no_depth(scraped):
    _, batches, _ = result_of(scraped([vllm(0, 0), vllm(10, 10), *[None] * 7, vllm(790, 90), vllm(800, 100)]))
    assert batches.queue_depth_mean is None
    assert batches.mean_size == 8


def test_counters_that_cover_a_third_of_the_window_give_no_mean():
    rows = [
        {"scrape": number + 1, "unix_s": number, "source": 0, "name": f"vllm:{name}", "labels": "{}", "value": number}
        for number in range(4)
        for name in ("generation_tokens_total", "iteration_tokens_total_count")
    ]
    scrapes = Scrapes(built_in_tables()["vllm"], tried=11, failed=7)
    made = trial(evenly(0.05, count=100), metrics=pd.DataFrame(rows), scrapes=scrapes, timing=Timing(0, 10, 0))
    assert result_of(summary_of(made))[1].mean_size is None
    # A second replica that never answered leaves no rows at all.
    rows = [row | {"unix_s": 3.3 * row["unix_s"]} for row in rows]
    scrapes = Scrapes(built_in_tables()["vllm"], tried=8, failed=4)
    made = trial(evenly(0.05, count=100), metrics=pd.DataFrame(rows), scrapes=scrapes, timing=Timing(0, 10, 0))
    assert result_of(summary_of(made))[1].mean_size is None


def test_one_failed_scrape_of_twenty_costs_no_figure(scraped):
    texts = [None if n == 9 else vllm(8 * n, n, 3) for n in range(21)]
    _, batches, problems = result_of(scraped(texts, times_s=[n / 2 for n in range(21)]))
    assert (batches.mean_size, batches.queue_depth_mean, problems) == (8, 3, {"metrics_gap"})


def test_a_restart_leaves_no_total_of_preemptions(scraped):
    texts = [vllm(8 * n, n) + f"vllm:num_preemptions_total {n}\n" for n in (100, 110, 5, 15)]
    _, batches, _ = result_of(scraped(texts))
    assert (batches.mean_size, batches.preemptions) == (8, None)


TF_SERVING = ":tensorflow:serving:"
PADDED = series(
    f"{TF_SERVING}batching_session:", processed_batch_size_sum=80, processed_batch_size_count=10, padding_size_sum=30
)


def test_tf_servings_padding_is_not_part_of_its_batches(scraped):
    own = series(TF_SERVING, 'model_name="m"', request_count=50)
    idle = series(TF_SERVING, 'model_name="other"', request_count=7)
    assert result_of(scraped(growing(PADDED | own, idle)))[1].mean_size == 5


def test_tf_servings_batches_are_unknown_while_another_model_is_served(scraped):
    requests = {f'{TF_SERVING}request_count{{model_name="{name}"}}': 25 for name in ("m", "other")}
    assert result_of(scraped(growing(PADDED | requests)))[1].mean_size is None


@pytest.mark.parametrize(("refused", "queue_ms"), [(0, 10), (50, None)])
def test_torchserves_refusals_may_be_another_models(scraped, refused, queue_ms):
    counters = series("ts_", 'model_name="m"', inference_requests_total=100, queue_latency_microseconds=1e6)
    counters |= series("ts_", 'model_name="other"', inference_requests_total=50) | {"Requests5XX": refused}
    assert result_of(scraped(growing(counters)))[1].queue_ms == queue_ms


def test_ray_serves_requests_are_no_batch_size_with_two_batch_functions(scraped):
    counters = {f'ray_serve_actual_batch_size_count{{function_name="{name}"}}': 10 for name in "ab"}
    texts = growing(counters | {"ray_serve_deployment_request_counter_total": 80})
    assert result_of(scraped(texts))[1].mean_size is None


def test_tritons_counters_say_nothing_of_a_model_that_streams(scraped):
    texts = growing(series("nv_inference_", 'model="m"', count=100, exec_count=100))
    assert result_of(scraped(texts, chunks=4))[1].mean_size is None


@pytest.mark.parametrize(
    "config", [{"platform": "ensemble"}, {"backend": "vllm"}, {"model_transaction_policy": {"decoupled": True}}]
)
def test_tritons_statistics_are_not_used_for_a_model_that_it_does_not_batch(config):
    client = Scripted(Endpoint(origin=""))
    client.answers = {
        "/metrics": 'nv_inference_count{model="m"} 1\n',
        "/v2/models/m/stats": '{"model_stats": [{"name": "m"}]}',
        "/v2/models/m/config": json.dumps(config),
    }
    assert find_metrics(client, ["/metrics"], [], ["/v2/models/m/stats"], None) is None


@pytest.mark.parametrize(("deferred", "depth"), [(6, 6), (4, 6), (9, 9)])
def test_llama_cpps_queue_holds_the_requests_that_its_gauge_has_not_seen(scraped, deferred, depth):
    """Eight requests are in flight at any time, and there are two slots. A longer queue has other clients in it."""
    texts = growing({}, series("llamacpp:", requests_processing=2, requests_deferred=deferred))
    summary = scraped(texts, times_s=[-1, 2.05, 4.05, 11], ended_s=lambda number: number / 10 + 0.8)
    assert result_of(summary)[1].queue_depth_mean == depth


def test_the_charts_lines_are_those_of_the_figures():
    rows = [
        {"scrape": at_s + 1, "unix_s": at_s, "source": source, "name": f"vllm:{name}", "labels": "{}", "value": value}
        for at_s in range(11)
        for source in (0, 1)
        for name, value in (
            ("generation_tokens_total", 50 * at_s),
            ("iteration_tokens_total_count", 10 * at_s),
            ("num_requests_waiting", 3),
            ("kv_cache_usage_perc", 0.5 * source),
        )
    ]
    made = trial(evenly(0.05, count=100), metrics=pd.DataFrame(rows), scrapes=Scrapes(built_in_tables()["vllm"], 22, 0))
    lines = over_the_run(Evidence([made]))[["mean_size", "queue_depth", "kv_used_fraction"]]
    assert lines.drop_duplicates().to_numpy().tolist() == [[5, 6, 0.25]]
