"""`bench serve`, as a real process."""

import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from targets.batch_log import Visit
from targets.server.log_buffer import LogBuffer
from tests.support.commands import bench, eventually, running, serving


@pytest.fixture(scope="module")
def url():
    with serving("continuous") as url:
        yield url


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def log_of(url, request_id):
    records, cursor = [], 0
    while (page := httpx.get(f"{url}/telemetry", params={"cursor": cursor}).json())["records"]:
        records, cursor = records + page["records"], page["next_cursor"]
    batches = [record for record in records if request_id in record.get("requests", ())]
    return batches, [record for record in records if record.get("id") == request_id]


def post(url, request_id="", **body):
    return httpx.post(f"{url}/v1/completions", json=body, headers={"x-request-id": request_id}, timeout=30)


def test_the_openai_client_gets_the_same_text_by_every_route(client):
    [model] = client.models.list()
    common = {"model": model.id, "max_tokens": 7}
    messages = [{"role": "user", "content": "one two three"}]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    whole = client.completions.create(prompt="one two three", **common)
    text = whole.choices[0].text
    assert (model.id, len(text.split()), whole.choices[0].finish_reason) == ("tiny-decoder", 7, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (3, 7, 10)
    chat = client.chat.completions.create(messages=messages, **common)
    assert (chat.choices[0].message.content, chat.usage) == (text, whole.usage)
    *chunks, last = client.completions.create(prompt="one two three", **common, **streamed)
    assert ("".join(chunk.choices[0].text for chunk in chunks), len(chunks), last.usage) == (text, 7, whole.usage)
    with client.chat.completions.stream(messages=messages, **common) as stream:
        *_, done = stream
    assert done.content == text


def test_the_openai_client_raises_its_own_errors(client):
    with pytest.raises(openai.NotFoundError, match="tiny-decoder"):
        client.completions.create(model="gpt", prompt="a")
    with pytest.raises(openai.BadRequestError, match="can never fit"):
        client.completions.create(model="tiny-decoder", prompt="a", max_tokens=9000, stream=True)


def test_a_prompt_gets_the_same_text_alone_and_in_company(url):
    def complete(length):
        return post(url, f"company-{length}", prompt=list(range(length)), max_tokens=200).json()["choices"][0]["text"]

    lengths = [3, 20, 90, 200]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(complete, lengths))
    assert max(len(batch["requests"]) for batch in log_of(url, "company-20")[0]) > 1
    assert together == [complete(length) for length in lengths]


def test_the_batch_log_names_each_step_of_a_request(url):
    post(url, "mine", prompt="a b c d e", max_tokens=3)
    batches, [visit] = log_of(url, "mine")
    assert [(batch["computed_tokens"], batch["generated_tokens"]) for batch in batches] == [(5, 1), (1, 1), (1, 1)]
    assert visit["arrived_s"] < batches[0]["end_s"] == batches[1]["start_s"]
    assert (visit["last_output_s"], visit["outcome"]) == (batches[-1]["end_s"], "ok")


def test_a_client_that_leaves_stops_being_computed(url):
    body = {"prompt": "a", "max_tokens": 8000, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, headers={"x-request-id": "leaver"}) as response:
        next(response.iter_lines())
    [visit] = eventually(lambda: log_of(url, "leaver")[1])
    post(url, "next", prompt="a", max_tokens=5)
    last = log_of(url, "next")[0][-1]
    assert (visit["outcome"], last["requests"], last["kv_used_fraction"]) == ("cancelled", ["next"], 1 / 4096)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b'{"prompt": "\xff"}', 400),
        (b'{"prompt": ""}', 400),
        (b'{"prompt": ["a", "b"]}', 400),
        (b'{"prompt": [99999]}', 400),
        (b'{"prompt": "a", "max_tokens": 0}', 400),
        (b'{"prompt": "a", "n": 2}', 400),
        pytest.param(b'{"x": ' + b"[" * 100_000, 400, id="nested"),
        pytest.param(b" " * (4 * 2**20 + 1), 413, id="large"),
    ],
)
def test_a_bad_body_is_refused_and_the_server_goes_on(url, body, status):
    response = httpx.post(f"{url}/v1/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
    assert httpx.get(f"{url}/health").status_code == 200


def test_metrics_are_the_totals_of_what_was_served():
    with serving("static:batch_size=2,model=synthetic-decoder") as url, ThreadPoolExecutor() as pool:
        list(pool.map(lambda count: post(url, prompt="a " * count, max_tokens=count), (2, 5)))
        families = list(text_string_to_metric_families(httpx.get(f"{url}/metrics").text))
    totals = Counter()
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name.removeprefix("batchlens_")] += sample.value
    expected = {"requests_total": 2, "batches_total": 5, "batch_size_sum": 7, "generated_tokens_total": 7}
    expected |= {"computed_tokens_total": 18, "useful_tokens_total": 12, "idle_slots_total": 3, "kv_used_ratio": 0}
    assert {name: totals[name] for name in expected} == expected


def test_an_encoder_serves_the_openai_client_and_bench(tmp_path):
    with serving("dynamic:model=tiny-encoder,max_batch_size=2") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        texts = ["one", "two words", "and three words"]
        together = client.embeddings.create(model="tiny-encoder", input=texts)
        alone = [client.embeddings.create(model="tiny-encoder", input=text, encoding_format="float") for text in texts]
        assert post(url, prompt="a").json()["error"]["message"] == "tiny-encoder is served at /v1/embeddings"
        run = bench(f"run {url} --rate 100 --duration 1 --warmup 0", tmp_path)
    for found, single in zip(together.data, alone, strict=True):
        assert found.embedding == pytest.approx(single.data[0].embedding, abs=1e-5)
    assert (together.usage.prompt_tokens, len(together.data[0].embedding)) == (6, 128)
    result = run.result
    assert (result["errors"], result["ttft_ms"], result["output_tokens"]) == ({}, None, None)
    assert (result["batches"]["joined_fraction"], result["batches"]["padding_ratio"] > 0) == (1, True)


@pytest.mark.download
def test_a_real_chat_model_answers_stops_and_is_joined(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(f"continuous:model={name},kv_blocks=256") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", default_headers={"x-request-id": "chat"})
        chunks = list(client.chat.completions.create(model=name, messages=messages, max_tokens=60, stream=True))
        batches, [visit] = log_of(url, "chat")
        run = bench(f"run {url} -p steady --rate 2 --duration 3 --warmup 0 --output-tokens 4 --ignore-eos", tmp_path)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "The capital of France is Paris."
    assert (chunks[-1].choices[0].finish_reason, visit["last_output_s"]) == ("stop", batches[-2]["end_s"])
    assert (run.result["errors"], run.result["batches"]["joined_fraction"]) == ({}, 1)


def test_refusals_do_not_wait_for_the_step_on_the_device():
    mode = "none:model=synthetic,fixed_ms=600000,max_queue_size=1,queue_timeout_ms=1500"
    with serving(mode) as url, ThreadPoolExecutor() as pool:
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{url}/v1/completions", json={"prompt": "a"}, timeout=0.3)
        replies = list(pool.map(lambda _: post(url, prompt="a", stream=True), range(2)))
    assert {(reply.status_code, reply.json()["error"]["code"]) for reply in replies} == {
        (503, "queue_full"),
        (503, "queue_timeout"),
    }


def test_the_log_is_bounded_and_says_what_a_slow_reader_missed():
    visits = [Visit(id=f"{number:02}", arrived_s=0, last_output_s=None) for number in range(10)]
    log = LogBuffer(max_bytes=4 * len(msgspec.json.encode(visits[0])))
    for visit in visits:
        log.append(visit)
    page = log.page(cursor=2, limit=3, device="cpu")
    assert [msgspec.json.decode(record)["id"] for record in page.records] == ["06", "07", "08"]
    assert (page.missed, page.next_cursor, page.end_cursor) == (4, 9, 10)
    assert log.page(cursor=9, limit=3, device="cpu").missed == 0


def test_a_port_in_use_is_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = bench(f"serve --port {taken.getsockname()[1]}", tmp_path)
    [line] = run.stderr.splitlines()
    assert (run.exit_code, "in use" in line, "--port" in line) == (2, True, True)


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_the_engine_is_a_process_that_ends_with_the_server(number, exit_code):
    with running("serve none --model synthetic --port 0") as server:
        assert post(server.stdout.readline().strip(), prompt="a").status_code == 200
        [engine] = psutil.Process(server.pid).children()
        assert not any("torch" in region.path for region in engine.memory_maps())
        server.send_signal(number)
        assert server.wait(10) == exit_code
    eventually(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
