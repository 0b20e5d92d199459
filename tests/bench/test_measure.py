"""`laguna measure` against a server with a known pace, and against laguna's own on a small random GGUF file."""

import json
import socket
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from laguna_cli.main import main
from laguna_core.checkpoint.local import read_shape
from tests.support.builds import pin_of
from tests.support.engines import engine_for, request
from tests.support.paths import PYTHONPATH
from tests.support.random_gguf import FIRST_WORD, write_random

PREFILL_S = 0.001  # for each token
DECODE_S = 0.02


def measure(*arguments):
    return CliRunner().invoke(main, ["measure", *map(str, arguments)])


def small_shape():
    shape = pin_of("Q4_K_M").shape
    dense, sparse = shape.layers[:2]
    experts = replace(sparse.experts, count=4, per_token=2, width=256, shared_width=256)
    layers = (replace(dense, heads=2, mlp_width=256), replace(sparse, heads=2, experts=experts))
    return replace(shape, vocab=1024, hidden=256, kv_heads=1, layers=layers)


@pytest.fixture(scope="module")
def random_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("random") / "small.gguf"
    write_random(path, small_shape())
    return path


@pytest.fixture
def url():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return f"http://127.0.0.1:{unused.getsockname()[1]}"


class Paced(BaseHTTPRequestHandler):
    """Two tokens a word and seven a message. It closes its connection after each reply, and does not say so."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.answer(json.dumps({"data": [{"id": name} for name in self.server.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append((self.path, self.headers["Authorization"], body))
        prompt = sum(7 + 2 * len(message["content"].split()) for message in body["messages"])
        chunks = [{"choices": [{"delta": {"role": "assistant", "content": ""}}]}]
        chunks += [{"choices": [{"delta": {"content": " word"}}]}] * body["max_tokens"]
        chunks += [{"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": body["max_tokens"]}}]
        self.server.waits += [PREFILL_S * prompt, *[DECODE_S] * (body["max_tokens"] - 1), 0]
        self.answer(self.server.stream or "".join(f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks))

    def answer(self, text):
        self.send_response(self.server.status if self.command == "POST" else 200)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())
        self.close_connection = True

    def log_message(self, *_):
        pass


@pytest.fixture
def paced(monkeypatch):
    """The client's clock is read before a request and at each token, and moves only by the server's `waits`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Paced)
    vars(server).update(models=["only"], asked=[], waits=[], status=200, stream=None, now=0.0)
    server.url = f"http://127.0.0.1:{server.server_port}"

    def clock():
        server.now += server.waits.pop(0) if server.waits else 0
        return server.now

    monkeypatch.setattr("laguna_cli.measure.client.time", SimpleNamespace(perf_counter=clock))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    with server:
        yield server
        server.shutdown()


def test_figures_are_the_servers_pace_at_the_stated_lengths(paced):
    result = measure(paced.url, "--work", "decode,agent,prefill", "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert report["decode"]["tok_s"] == pytest.approx(1 / DECODE_S)
    assert report["decode"]["prompt_tokens"] == pytest.approx(1024, abs=1)
    assert report["decode"]["first_token_ms"] == pytest.approx(1024, abs=1.1)
    assert report["prefill"]["tok_s"] == pytest.approx(1 / PREFILL_S)
    assert report["prefill"]["prompt_tokens"] == pytest.approx(8192, abs=1)
    assert report["agent"]["cold_first_token_ms"] == pytest.approx(32_000, abs=1.1)
    assert report["agent"]["first_token_ms"] == pytest.approx(32_000 + 3 * (1000 + 207), abs=5)
    assert report["agent"]["worst_first_token_ms"] == pytest.approx(32_000 + 5 * (1000 + 207), abs=7)
    assert "rows" not in report


def test_requests_carry_the_name_and_key_and_never_repeat_a_prompt(paced):
    paced.models = ["one", "two"]
    assert "Choose one with --name" in measure(paced.url).output
    for _ in range(2):
        assert measure(paced.url + "/v1/", "--work", "decode", "--name", "two", "--api-key", "k").exit_code == 0
    sent = {(path, key, body["model"]) for path, key, body in paced.asked}
    assert sent == {("/v1/chat/completions", "Bearer k", "two")}
    starts = {body["messages"][0]["content"][:30] for _, _, body in paced.asked}
    assert len(starts) == len(paced.asked)


@pytest.mark.parametrize(
    ("status", "stream", "message"),
    [
        (400, "too \x1b[31mlong", "answered 400 to /v1/chat/completions: too ␛[31mlong"),
        (200, 'data: {"error": "out of memory"}\n\n', "in the middle of a reply: out of memory"),
        (200, 'data: {"choices": [{"delta": {"content": "a"}}]}\n\n', "no token counts"),
        (200, "data: <html>\n\n", "does not answer as OpenAI's API does"),
    ],
)
def test_a_servers_failure_is_a_message_and_no_figure(paced, status, stream, message):
    paced.status = status
    paced.stream = stream
    result = measure(paced.url, "--json")
    assert result.exit_code == 3
    assert message in result.stderr
    assert result.stdout == ""


def test_mistakes_are_named(paced, url):
    assert "is not a server's address" in measure("localhost:8000").stderr
    assert "Nothing listens" in measure(url).stderr
    assert "add -- and the command" in measure(url, "--work", "start").stderr
    assert "'decod' is not one of" in measure(url, "--work", "decod").stderr
    assert "Cannot run 'no-such-server'" in measure(url, "--", "no-such-server").stderr
    assert "already" in measure(paced.url, "--", "true").stderr
    ended = measure(url, "--", "sh", "-c", "echo no such model; exit 7").stderr
    assert "status 7" in ended
    assert "no such model" in ended


def test_the_random_file_has_the_shape_it_was_given(random_file):
    shape = read_shape(random_file)
    wanted = small_shape()
    assert replace(shape, layers=()) == replace(wanted, layers=())
    for layer, other in zip(shape.layers, wanted.layers, strict=True):
        assert dict(layer.formats) == dict(other.formats)
        assert replace(layer, formats=()) == replace(other, formats=())


def test_the_random_models_replies_vary_and_come_back_as_the_same_tokens(random_file):
    engine = engine_for(random_file)
    messages = [{"role": "user", "content": "ab cd"}]
    prompt = engine.setup.codec.prompt(messages).token_ids
    reply = engine.generate(request(prompt, 40, temperature=1.0, top_k=20))
    assert min(reply.token_ids) >= FIRST_WORD
    assert len(set(reply.token_ids)) > 30
    again = engine.setup.codec.prompt([*messages, {"role": "assistant", "content": reply.text}, *messages]).token_ids
    assert again[: len(prompt) + 40] == (*prompt, *reply.token_ids)


def test_all_five_kinds_on_lagunas_own_server(random_file, url, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    serve = ["serve", "-m", random_file, "--device", "cpu", "--drafter", "none", "--max-context", "2K"]
    result = measure(url, "--shrink", 64, "--", sys.executable, "-m", "laguna_cli", *serve, "--port", url.split(":")[2])
    assert result.exit_code == 0, result.output
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == [
        "start",
        "decode",
        "agent",
        "rows",
        "prefill",
    ]
    assert "Nothing listens" in measure(url).stderr
