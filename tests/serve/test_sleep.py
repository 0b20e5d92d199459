"""A server that sleeps, wakes and outlives its engine. The engine's process is a thread here, behind the real wire."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import ExitStack, closing, nullcontext
from multiprocessing.connection import Connection
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from laguna_cli.chat.store import ChatFile
from laguna_cli.main import main
from laguna_cli.serve import disk, engine_process
from laguna_cli.serve.guard import Limits
from laguna_cli.serve.keeper import Keeper
from laguna_cli.serve.link import offered
from laguna_cli.serve.server import Policy, Server
from laguna_cli.serve.sockets import listen, url_of
from laguna_cli.serve.status import Board
from laguna_core import load as loader
from laguna_core.errors import MachineError
from laguna_core.events import no_progress
from laguna_core.kv.disk_folder import servers_folder
from laguna_core.settings import Settings
from tests.serve.wire import CHAT, PLAIN, begin, body_for, fetch, until

SAMPLED = {"max_tokens": 8, "temperature": 1000, "seed": 3, "ignore_eos": True}


class ThreadProcess:
    def __init__(self, theirs):
        connection = Connection(os.dup(theirs.fileno()))
        self.stdin = SimpleNamespace(close=lambda: None)
        self._thread = threading.Thread(target=self._run, args=(connection,))
        self._thread.start()

    def _run(self, connection):
        with connection:
            engine_process.work(connection)

    def poll(self):
        return None if self._thread.is_alive() else 0

    def wait(self, seconds=None):
        self._thread.join(seconds)
        if self._thread.is_alive():
            raise subprocess.TimeoutExpired("engine", seconds)
        return 0

    def kill(self):
        pass


@pytest.fixture
def sleeper(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(engine_process, "_spawn", ThreadProcess)
    monkeypatch.setattr(engine_process, "heap_frozen", nullcontext)  # the heap is pytest's
    it = SimpleNamespace(engines=[], may_load=threading.Event(), card_is_taken=False)
    it.may_load.set()
    load = loader.load
    replan = loader.replan

    def replan_beside_a_game(setup):
        if it.card_is_taken:
            raise MachineError("Only 2.0 GiB of VRAM is free.")
        return replan(setup)

    def recorded_load(*arguments, **options):
        it.may_load.wait()
        it.engines.append(load(*arguments, **options))
        return it.engines[-1]

    def start(model=tiny, **policy):
        policy = Policy(grace=0, limits=Limits(keep_alive=0.05), **policy)
        settings = Settings(model=str(model), device="cpu", drafter="none", concurrency=4)
        listener = stack.enter_context(listen("127.0.0.1", 0, None, policy.limits))
        it.url = url_of(listener)
        it.board = Board(it.url, settings, policy)
        stack.enter_context(offered(it.board))
        it.keeper = stack.enter_context(closing(Keeper(settings, policy.idle, policy.cache_disk, restarts=True)))
        it.board.describe(it.keeper.prepare(no_progress))
        it.keeper.load(no_progress)
        it.server = it.board.server = Server(it.keeper, listener, policy, it.keeper)
        thread = threading.Thread(target=it.server.run)
        thread.start()
        stack.callback(thread.join)
        stack.callback(it.server.stop)
        stack.callback(it.may_load.set)
        return it

    def sleep():
        it.keeper.idle = 0.01
        until(lambda: it.board.status().state == "asleep")
        it.keeper.idle = None

    monkeypatch.setattr(loader, "load", recorded_load)
    monkeypatch.setattr(loader, "replan", replan_beside_a_game)
    it.sleep = sleep
    with ExitStack() as stack:
        it.stop = stack.close
        yield start


def text_of(url, **more):
    answer = fetch(url, PLAIN, body_for(PLAIN, **SAMPLED | more))
    assert answer.status == 200, answer.text
    return [choice["text"] for choice in answer.json["choices"]]


def laguna(*arguments, stdin=""):
    return CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def test_replies_are_those_of_an_engine_in_the_servers_process_before_and_after_a_sleep(sleeper, serve):
    expected = text_of(serve().url, n=3)
    assert len(set(expected)) == 3
    it = sleeper()
    assert text_of(it.url, n=3) == expected
    it.sleep()
    assert text_of(it.url, n=3) == expected
    assert len(it.engines) == 2
    assert it.engines[1].setup.fingerprint == it.engines[0].setup.fingerprint


def test_only_a_request_for_a_reply_wakes_it(sleeper):
    it = sleeper()
    models = fetch(it.url, "/v1/models").json
    it.sleep()
    assert fetch(it.url, "/v1/models").json == models
    assert fetch(it.url, "/health").status == 200
    assert fetch(it.url, "/v1/messages/count_tokens", body_for(CHAT)).status == 200
    assert json.loads(laguna("ps", "--json").stdout)[0]["state"] == "asleep"


def test_keep_alives_flow_while_it_loads(sleeper):
    it = sleeper()
    it.sleep()
    it.may_load.clear()
    with closing(begin(it.url, CHAT, body_for(CHAT, stream=True, **SAMPLED))) as connection:
        response = connection.getresponse()
        assert any(line.startswith(b":") for line in response)
        assert it.board.status().state == "waking"
        it.may_load.set()
        assert response.read().endswith(b"data: [DONE]\n\n")


def test_a_client_that_leaves_during_the_wake_is_never_answered(sleeper):
    it = sleeper()
    it.sleep()
    it.may_load.clear()
    with closing(begin(it.url, CHAT, body_for(CHAT))):
        until(it.server.dispatcher.open_jobs)
    until(lambda: not it.server.dispatcher.open_jobs())
    it.may_load.set()
    until(lambda: it.board.status().state == "ready")
    assert it.server.dispatcher.generated == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_taken_card_is_a_503_and_a_later_request_works(sleeper, stream):
    it = sleeper()
    expected = text_of(it.url)
    it.sleep()
    it.card_is_taken = True
    refused = fetch(it.url, CHAT, body_for(CHAT, stream=stream))
    assert refused.status == 503
    assert "Only 2.0 GiB of VRAM is free" in refused.text
    until(lambda: it.board.status().state == "asleep")
    it.card_is_taken = False
    assert text_of(it.url) == expected


def test_a_run_that_meets_a_taken_card_stops_with_no_failed_row(sleeper, tmp_path):
    it = sleeper()
    it.card_is_taken = True
    it.sleep()
    (tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n' * 3)
    done = laguna("run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    assert done.exit_code == 3
    assert "Only 2.0 GiB of VRAM is free" in done.stderr
    assert not (tmp_path / "out.jsonl").exists()


def test_a_fault_ends_its_requests_and_starts_a_new_engine(sleeper):
    def fail(batch):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    it = sleeper()
    expected = text_of(it.url)
    it.engines[0].runner.launch = fail
    lost = fetch(it.url, CHAT, body_for(CHAT))
    assert lost.status == 503
    assert "illegal memory access" in lost.text
    until(lambda: len(it.engines) == 2)
    assert text_of(it.url) == expected


def test_other_weights_are_never_loaded_under_the_old_name(sleeper, tiny, tmp_path):
    it = sleeper(model=shutil.copytree(tiny, tmp_path / "model"))
    it.sleep()
    os.utime(next((tmp_path / "model").glob("*.safetensors")), (0, 0))
    refused = fetch(it.url, CHAT, body_for(CHAT))
    assert refused.status == 503
    assert "have changed or gone" in refused.text


def test_other_code_is_never_started_by_the_old_server(sleeper, monkeypatch):
    it = sleeper()
    monkeypatch.setattr(engine_process, "build", lambda: "newer")
    it.sleep()
    assert "laguna has been updated" in fetch(it.url, CHAT, body_for(CHAT)).text


def test_a_chat_saves_its_kv_and_a_sleeping_server_restores_it(sleeper):
    it = sleeper()
    flags = ("--session", "a", "--json", "--max-tokens", 5, "--no-think")
    first = laguna("chat", "x" * 200, "--save-kv", *flags)
    assert "Using the server" in first.stderr
    assert "Saved the KV state" in first.stderr
    it.sleep()
    second = laguna("chat", "more", *flags)
    assert "Restored the KV state" in second.stderr
    assert json.loads(second.stdout)["usage"]["cached_tokens"] >= json.loads(first.stdout)["usage"]["prompt_tokens"]


def converse(it, messages, text):
    """One turn, whose reply does not encode back to the tokens that were drawn. Gives the usage."""
    messages.append({"role": "user", "content": text})
    answer = fetch(it.url, CHAT, {"messages": messages, "think": False, **SAMPLED, "max_tokens": 20}).json
    messages.append({"role": "assistant", "content": answer["choices"][0]["message"]["content"]})
    return answer["usage"]


def cached(usage):
    return usage["prompt_tokens_details"]["cached_tokens"]


def on_disk():
    return [path for path in servers_folder().rglob("*") if path.is_file()]


def test_a_conversation_survives_sleep_and_restart(sleeper, serve):
    texts = ("x" * 300, "second", "third")
    unbroken = []
    plain = serve()
    expected = [converse(plain, unbroken, text) for text in texts]

    messages = []
    it = sleeper(cache_disk=1 << 30)
    converse(it, messages, texts[0])
    it.sleep()
    assert converse(it, messages, texts[1]) == expected[1]
    it.stop()
    assert converse(sleeper(cache_disk=1 << 30), messages, texts[2]) == expected[2]
    assert cached(expected[2]) > expected[1]["prompt_tokens"]
    assert messages == unbroken
    assert {path.stat().st_mode & 0o777 for path in on_disk()} == {0o600}


def test_the_disk_is_written_behind_the_replies(sleeper, monkeypatch):
    monkeypatch.setattr(disk, "QUIET_SECONDS", 0.01)
    converse(sleeper(cache_disk=1 << 30), [], "x" * 300)
    until(lambda: {".turns", ".snapshot"} <= {path.suffix for path in on_disk()})


def test_damaged_files_cost_only_a_prefill(sleeper):
    first = []
    it = sleeper(cache_disk=1 << 30)
    converse(it, first, "x" * 300)
    it.stop()
    for path in on_disk():
        path.write_bytes(path.read_bytes()[:-8] + b"damaged!")
    again = []
    assert cached(converse(sleeper(cache_disk=1 << 30), again, "x" * 300)) == 0
    assert again == first


def test_a_folder_that_cannot_be_made_is_a_warning(sleeper, capsys):
    servers_folder().parent.mkdir(parents=True)
    servers_folder().touch()
    assert text_of(sleeper(cache_disk=1 << 30).url)
    assert "The server goes on without it" in capsys.readouterr().err


def test_an_unsaved_chat_and_a_run_never_reach_the_disk(sleeper):
    it = sleeper(cache_disk=1 << 30)
    assert "Using the server" in laguna("chat", "x" * 300, "--no-save", "--max-tokens", 3).stderr
    assert "Using the server" in laguna("run", "-", "--max-tokens", 3, stdin=json.dumps({"prompt": "y" * 300})).stderr
    it.sleep()
    assert on_disk() == []
    laguna("chat", "z" * 300, "--max-tokens", 3)
    it.sleep()
    assert on_disk()


def chat(name, text):
    """Gives the number of tokens that were cached."""
    done = laguna("chat", text, "--session", name, "--json", "--max-tokens", 3, "--no-think")
    return json.loads(done.stdout)["usage"]["cached_tokens"]


def holders_of(text):
    """The files that have its tokens."""
    tokens = np.array(list(text.encode()), np.int32)
    steps = np.diff(tokens).tobytes()  # a token is a byte plus a constant
    return [path for path in on_disk() if steps in np.diff(np.frombuffer(path.read_bytes(), np.int32)).tobytes()]


@pytest.mark.parametrize("state", ["not written", "running", "asleep", "stopped"])
def test_a_removed_chat_leaves_the_disk_and_the_others_stay(sleeper, monkeypatch, state):
    monkeypatch.setattr(disk, "QUIET_SECONDS", 0.01 if state == "running" else 60)
    it = sleeper(cache_disk=1 << 30)
    chat("kept", "x" * 200)
    chat("secret", "x" * 200 + "swordfish")
    if state == "asleep":
        it.sleep()
    elif state == "stopped":
        it.stop()
    if state != "not written":
        until(lambda: holders_of("swordfish"))
    assert laguna("chats", "rm", "secret").exit_code == 0
    assert not holders_of("swordfish")
    it.stop()
    assert not holders_of("swordfish")

    sleeper(cache_disk=1 << 30)
    assert chat("kept", "more") > 200
    laguna("chats", "rm", "kept")
    assert not any(path.stat().st_size for path in on_disk())


@pytest.mark.parametrize("damaged", [False, True])
def test_a_renamed_or_damaged_chat_leaves_the_disk_too(sleeper, damaged):
    it = sleeper(cache_disk=1 << 30)
    chat("first", "x" * 200)
    ChatFile("first").path.rename(ChatFile("second").path)
    assert chat("second", "swordfish") > 200
    it.stop()
    assert holders_of("swordfish")
    if damaged:
        ChatFile("second").path.write_text("{")
    assert laguna("chats", "rm", "second").exit_code == 0
    assert not any(path.stat().st_size for path in on_disk())


def test_forget_removes_all_that_a_server_wrote_and_nothing_else(sleeper):
    it = sleeper(cache_disk=1 << 30)
    converse(it, [], "x" * 300)
    it.stop()
    assert len(on_disk()) > 2
    (servers_folder() / "mine.txt").touch()
    assert laguna("stop", "--forget").exit_code == 0
    assert [path.name for path in servers_folder().iterdir()] == ["mine.txt"]


def test_the_engines_process_captures_its_graphs_while_it_waits(sleeper, monkeypatch):
    left = [False, True, True]
    monkeypatch.setattr(engine_process, "CAPTURE_AFTER", 0.01)
    monkeypatch.setattr("laguna_core.engine.Engine.capture_behind", lambda engine: bool(left) and left.pop())
    sleeper()
    until(lambda: not left)
