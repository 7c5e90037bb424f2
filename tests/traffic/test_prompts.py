import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import tokenizers

from harness.apis.route import Route
from harness.endpoints.preflight import counted_vocabulary
from harness.errors import InputError
from harness.generator.prompts import Prompts
from harness.traffic.rows import Vocabulary
from harness.traffic.tokenizer import Tokenizer
from tests.support.traffic import body, load, prompts_of, requests_of

TEXTS = ["Où est le café?", 'Say "hi", twice']
SHAREGPT = [
    {
        "id": "a",
        "conversations": [
            {"from": "human", "value": TEXTS[0]},
            {"from": "gpt", "value": "x" * 40},
            {"from": "human", "value": "more"},
        ],
    },
    {"id": "b", "conversations": []},
    {"id": "c", "conversations": [{"from": "gpt", "value": "…"}, {"from": "human", "value": TEXTS[1]}]},
]


def from_file(tmp_path, name, content, requests=2, **fields):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return requests_of("steady", rate_rps=1, requests=requests, prompts=str(tmp_path / name), **fields)


@pytest.mark.parametrize("tokens", [1, 4, 5, 8, 9, 34_408, 80_000])
def test_prompts_have_their_length(tokens):
    texts = prompts_of("steady", rate_rps=1, requests=20, prompt_tokens=tokens)
    assert {len(text.split(" ")) for text in texts} == {tokens}


def test_openings_never_repeat_even_between_trials_of_one_seed():
    texts = [text for _ in range(2) for text in prompts_of("steady", rate_rps=1, requests=2000)]
    assert len({tuple(text.split()[:8]) for text in texts}) == 4000


def text_of(vocabulary, words):
    return Prompts(vocabulary, "trial").make(None, words, 0, 0)[0].content


@pytest.mark.parametrize("vocabulary", [Vocabulary(), Vocabulary.counted(2, 0)])
def test_a_long_prompt_has_english_word_order_and_never_repeats_a_passage(vocabulary):
    text = text_of(vocabulary, 32_768)
    words = text.split()
    assert set(words) <= set(vocabulary.words)
    after_modals = set(re.findall(r" (?:will|must) (\w+)", text))
    assert {"take", "find"} <= after_modals
    assert not after_modals & {"took", "the", "this", "book", "will", "near"}
    assert not re.search(r" (the|a|this|each) (the|a|this|each|near|took|will|\.) | a [aeiou]", text)
    assert max(Counter(zip(*(words[start:] for start in range(32)), strict=False)).values()) == 1


def test_shared_prefixes_are_the_same_on_every_worker_and_new_in_every_trial():
    def prefixes(trial_id):
        texts = prompts_of("chat", rate_rps=1, requests=400, trial_id=trial_id)
        assert len({tuple(text.split()[:72]) for text in texts}) == 400
        return Counter(tuple(text.split()[:64]) for text in texts)

    first = prefixes("a")
    assert len(first) == 4
    assert min(first.values()) > 70
    assert first == prefixes("a")
    assert not first.keys() & prefixes("b").keys()


def test_each_input_of_a_request_draws_its_own_length():
    for request in requests_of("mixed-length", "embeddings", rate_rps=1, requests=5, inputs_per_request=8):
        lengths = [len(text.split()) for text in body(request)["input"]]
        assert len(lengths) == 8
        assert sum(lengths) == request.prompt_tokens
        assert len(set(lengths)) > 1


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\ufeff" + "\r\n\r\n".join(TEXTS)),
        ("p.jsonl", "\n".join(json.dumps({"id": 1, "Prompt": text}) for text in TEXTS)),
        ("p.jsonl", "\n".join(json.dumps({"messages": [{"role": "user", "content": text}]}) for text in TEXTS)),
        ("p.csv", '\ufeffMy prompts\r\nid;Prompt\r\n1;Où est le café?\r\n\r\n2;"Say ""hi"", twice"\r\n'),
        ("p.csv", 'text\nOù est le café?\n"Say ""hi"", twice"'),
        ("p.tsv", 'prompt\tmax_tokens\nOù est le café?\t1\nSay "hi", twice\t1'),
        ("p.tsv", '\t"prompt"\n0\t"Où est le café?"\n1\t"Say ""hi"", twice"'),
        ("p.tsv", 'prompt;max_tokens\nOù est le café?;1\n"Say ""hi"", twice";1'),
        ("p.json", json.dumps(SHAREGPT, indent=1)),
        ("p.json", json.dumps(SHAREGPT).replace("human", " Human")),
    ],
)
def test_each_prompt_of_a_file_is_sent_once_a_pass_after_four_new_words(tmp_path, name, content):
    requests = from_file(tmp_path, name, content, requests=6)
    texts = [body(request)["prompt"] for request in requests]
    assert Counter(text.split(" ", 4)[4] for text in texts) == dict.fromkeys(TEXTS, 3)
    assert len(set(texts)) == 6
    assert {request.prompt_tokens for request in requests} == {None}


def test_classes_share_one_pass_of_a_file_and_between_tabs_a_quote_is_text(tmp_path):
    texts = [f'"Question {number}, please' for number in range(60)]
    (tmp_path / "p.tsv").write_text("\n".join(["prompt", *texts]))
    sent = prompts_of("mixed-length", rate_rps=1, requests=60, prompts=str(tmp_path / "p.tsv"))
    assert sorted(text.split(" ", 4)[4] for text in sent) == sorted(texts)


def test_a_files_output_lengths_override_the_profiles(tmp_path):
    assert {request.output_tokens for request in from_file(tmp_path, "p.json", json.dumps(SHAREGPT))} == {10, 16}
    assert {request.output_tokens for request in from_file(tmp_path, "p.csv", "prompt,max_tokens\na,3\nb,")} == {3, 16}


def test_a_verbatim_conversation_keeps_its_roles_and_leaves_out_its_answer(tmp_path):
    messages = [{"role": role, "content": role * 4} for role in ("system", "user", "assistant", "user", "assistant")]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    load(tmp_path, "rate = 1\n[[lengths]]\nprompts = 'chats.jsonl'\nverbatim = true", "p.toml")
    [sent] = map(body, requests_of(tmp_path / "p.toml", "chat", requests=1))
    assert sent["messages"] == messages[:4]
    assert sent["max_tokens"] == 9


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.json", json.dumps(SHAREGPT).replace("human", "customer"), "item 1: .*none of human"),
        ("p.csv", 'prompt,max_tokens\n"a\nb\nc",1\nd,many', "line 5"),
        ("p.txt", " \n", "holds no prompt"),
        ("p.csv", "prompt\ncafé".encode("cp1252"), "not UTF-8"),
        ("p.csv", "prompt\none\ntwo, three", "line 3"),
        ("p.jsonl", '{"prompt": "a"}\n{"other": "b"}', "line 2: no prompt column"),
        ("p.jsonl", '{"prompt": ""}', "line 1: the prompt is empty"),
        ("p.json", '[{"prompt": "a"}, {"messages": [{"role": "system", "content": "b"}]}]', "item 2: .*the user's"),
    ],
)
def test_a_bad_prompt_file_names_its_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        from_file(tmp_path, name, content)


@pytest.fixture
def small_tokenizer(tmp_path):
    """A tokenizer that splits many of the built-in words into pieces, and adds a start token."""
    made = tokenizers.ByteLevelBPETokenizer()
    made.train_from_iterator(
        [*Vocabulary().words[::2], " ".join(Vocabulary().words[::2] * 2)], min_frequency=1, special_tokens=["<s>"]
    )
    made.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    made.save(str(tmp_path / "tokenizer.json"))
    return tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))


def miscounted(truth, requests):
    return sum(len(truth.encode(body(request)["prompt"])) != request.prompt_tokens for request in requests)


def test_a_tokenizer_makes_lengths_exact(tmp_path, small_tokenizer):
    assert miscounted(small_tokenizer, requests_of("chat", rate_rps=1, requests=50)) == 50
    tokenizer = Tokenizer(str(tmp_path))
    assert miscounted(small_tokenizer, requests_of("chat", tokenizer=tokenizer, rate_rps=1, requests=50)) == 0
    assert miscounted(small_tokenizer, from_file(tmp_path, "p.txt", "the zebra, of course", tokenizer=tokenizer)) == 0


def test_a_server_that_splits_words_counts_the_length_that_was_asked_for(small_tokenizer):
    def send(route, _):
        tokens = len(small_tokenizer.encode(route.prompts.prompts[0][0].content))
        return SimpleNamespace(fault=None, reported=SimpleNamespace(prompt_tokens=tokens))

    server = SimpleNamespace(send=send, plan=SimpleNamespace(inputs_per_request=1))
    vocabulary = counted_vocabulary(server, Route("", "model", "completions", "/"))
    assert vocabulary.tokens_per_word > 1.5
    text = text_of(vocabulary, round(vocabulary.words_for(20_000, has_chat_template=False)))
    assert len(small_tokenizer.encode(text)) == pytest.approx(20_000, rel=0.02)


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_real_tokenizer_makes_lengths_exact(name):
    truth = tokenizers.Tokenizer.from_pretrained(name)
    truth.no_padding()
    truth.no_truncation()
    assert miscounted(truth, requests_of("chat", tokenizer=Tokenizer(name), rate_rps=1, requests=200)) == 0
