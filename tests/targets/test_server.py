"""Tests of `bench serve`, which runs as a real process."""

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


@pytest.mark.slow
def test_the_openai_client_gets_the_same_text_by_every_route(client):
    [model] = client.models.list()
    common = {"model": model.id, "max_tokens": 7}
    messages = [{"role": "user", "content": "one two three"}]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    whole = client.completions.create(prompt="one two three", **common)
    text = whole.choices[0].text
    assert model.id == "tiny-decoder"
    assert len(text.split()) == 7
    assert whole.choices[0].finish_reason == "length"
    assert whole.usage.prompt_tokens == 3
    assert whole.usage.completion_tokens == 7
    assert whole.usage.total_tokens == 10
    chat = client.chat.completions.create(messages=messages, **common)
    assert chat.choices[0].message.content == text
    assert chat.usage == whole.usage
    *chunks, last = client.completions.create(prompt="one two three", **common, **streamed)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text
    assert len(chunks) == 7
    assert last.usage == whole.usage
    with client.chat.completions.stream(messages=messages, **common) as stream:
        *_, done = stream
    assert done.content == text


def test_the_openai_client_raises_its_own_errors(client):
    with pytest.raises(openai.NotFoundError, match="tiny-decoder"):
        client.completions.create(model="gpt", prompt="a")
    with pytest.raises(openai.BadRequestError, match="can never fit"):
        client.completions.create(model="tiny-decoder", prompt="a", max_tokens=9000, stream=True)


@pytest.mark.slow
def test_a_prompt_gets_the_same_text_alone_and_in_a_batch(url):
    def complete(length):
        return post(url, f"batched-{length}", prompt=list(range(length)), max_tokens=200).json()["choices"][0]["text"]

    lengths = [3, 20, 90, 200]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(complete, lengths))
    assert max(len(batch["requests"]) for batch in log_of(url, "batched-20")[0]) > 1
    assert together == [complete(length) for length in lengths]


@pytest.mark.slow
def test_the_batch_log_names_each_step_of_a_request(url):
    post(url, "mine", prompt="a b c d e", max_tokens=3)
    batches, [visit] = log_of(url, "mine")
    assert [(batch["computed_tokens"], batch["generated_tokens"]) for batch in batches] == [(5, 1), (1, 1), (1, 1)]
    assert visit["arrived_s"] < batches[0]["end_s"] == batches[1]["start_s"]
    assert visit["last_output_s"] == batches[-1]["end_s"]
    assert visit["outcome"] == "ok"


@pytest.mark.slow
def test_a_client_disconnect_cancels_its_request_and_frees_its_blocks(url):
    body = {"prompt": "a", "max_tokens": 8000, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, headers={"x-request-id": "leaver"}) as response:
        next(response.iter_lines())
    [visit] = eventually(lambda: log_of(url, "leaver")[1])
    post(url, "next", prompt="a", max_tokens=5)
    last = log_of(url, "next")[0][-1]
    assert visit["outcome"] == "cancelled"
    assert last["requests"] == ["next"]
    assert last["kv_used_fraction"] == 1 / 4096


@pytest.mark.load
def test_work_stops_for_clients_that_hang_up_unstreamed_and_an_important_request_passes_the_others():
    def send(name, **body):
        connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port))
        data = msgspec.json.encode({"prompt": "a", "max_tokens": 100_000, **body})
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\nx-request-id: {name}\r\ncontent-length: {len(data)}"
        connection.sendall(f"{head}\r\n\r\n".encode() + data)
        return connection

    def logged(text):
        """The log grows without a pause, so only its first page is read."""
        return [each for each in httpx.get(f"{url}/telemetry").json()["records"] if text in str(each)]

    with serving("continuous:model=synthetic-decoder,fixed_ms=50,max_num_seqs=1") as url:
        with send("running"):
            eventually(lambda: logged("running"))
            with send("queued"), send("queued-stream", stream=True):
                assert post(url, prompt="a", max_tokens=2, priority=-1).status_code == 200
            eventually(lambda: len(logged("cancelled")) == 2)
        eventually(lambda: len(logged("cancelled")) == 3)
        assert post(url, "final", prompt="a", max_tokens=2, priority=1).status_code == 200
        assert [each["type"] for each in logged("queued")] == ["visit"] * 2


@pytest.mark.slow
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
        (b'{"prompt": "a", "priority": "high"}', 400),
        pytest.param(b'{"x": ' + b"[" * 100_000, 400, id="nested"),
        pytest.param(b" " * (4 * 2**20 + 1), 413, id="large"),
    ],
)
def test_a_bad_body_is_rejected_and_the_server_keeps_serving(url, body, status):
    response = httpx.post(f"{url}/v1/completions", content=body)
    assert response.status_code == status
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert httpx.get(f"{url}/health").status_code == 200


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_encoder_serves_embeddings_to_the_openai_client():
    with serving("dynamic:model=tiny-encoder,max_batch_size=2") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        texts = ["one", "two words", "and three words"]
        together = client.embeddings.create(model="tiny-encoder", input=texts)
        alone = [client.embeddings.create(model="tiny-encoder", input=text, encoding_format="float") for text in texts]
        assert post(url, prompt="a").json()["error"]["message"] == "tiny-encoder is served at /v1/embeddings"
    for found, single in zip(together.data, alone, strict=True):
        assert found.embedding == pytest.approx(single.data[0].embedding, abs=1e-5)
    assert together.usage.prompt_tokens == 6
    assert len(together.data[0].embedding) == 128


@pytest.mark.load
def test_bench_measures_an_encoder_and_reads_its_batch_log(tmp_path):
    with serving("dynamic:model=tiny-encoder,max_batch_size=2") as url:
        result = bench(f"run {url} --rate 100 --duration 1 --warmup 0", tmp_path).result
    assert result["errors"] == {}
    assert result["ttft_ms"] is None
    assert result["output_tokens"] is None
    assert result["batches"]["joined_fraction"] == 1
    assert result["batches"]["padding_ratio"] > 0


@pytest.mark.download
def test_a_real_chat_model_stops_at_eos_and_its_requests_match_the_batch_log(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(f"continuous:model={name},kv_blocks=256") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", default_headers={"x-request-id": "chat"})
        chunks = list(client.chat.completions.create(model=name, messages=messages, max_tokens=60, stream=True))
        batches, [visit] = log_of(url, "chat")
        run = bench(f"run {url} -p steady --rate 2 --duration 3 --warmup 0 --output-tokens 4 --ignore-eos", tmp_path)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "The capital of France is Paris."
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert visit["last_output_s"] == batches[-2]["end_s"]
    assert run.result["errors"] == {}
    assert run.result["batches"]["joined_fraction"] == 1


@pytest.mark.slow
def test_rejections_and_queue_timeouts_do_not_wait_for_the_running_step():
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
    assert page.missed == 4
    assert page.next_cursor == 9
    assert page.end_cursor == 10
    assert log.page(cursor=9, limit=3, device="cpu").missed == 0


def test_a_port_in_use_gives_a_one_line_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = bench(f"serve --port {taken.getsockname()[1]}", tmp_path)
    [line] = run.stderr.splitlines()
    assert run.exit_code == 2
    assert "in use" in line
    assert "--port" in line


@pytest.mark.slow
@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_the_engine_process_exits_with_the_server(number, exit_code):
    with running("serve none --model synthetic --port 0") as server:
        assert post(server.stdout.readline().strip(), prompt="a").status_code == 200
        [engine] = psutil.Process(server.pid).children()
        assert not any("torch" in region.path for region in engine.memory_maps())
        server.send_signal(number)
        assert server.wait(10) == exit_code
    eventually(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
