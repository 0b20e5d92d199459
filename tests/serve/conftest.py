"""Servers for these tests. All listen on loopback."""

import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from laguna_cli.serve.guard import Limits
from laguna_cli.serve.link import offered
from laguna_cli.serve.server import Policy, Server
from laguna_cli.serve.sockets import listen, url_of
from laguna_cli.serve.status import Board
from tests.serve.scripted import Process, scripted_output, serving
from tests.support.engines import engine_for
from tests.support.tiny import tiny_laguna


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    kinds = {"layer_types": ["full_attention", "sliding_attention"], "mlp_layer_types": ["dense", "dense"]}
    heads = {"num_attention_heads": 2, "num_attention_heads_per_layer": [2, 2], "num_key_value_heads": 1}
    tiny_laguna(folder, quantised=False, num_hidden_layers=2, intermediate_size=64, head_dim=32, **heads, **kinds)
    return folder


@pytest.fixture(scope="module")
def process(tiny, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), "-m", tiny, "--device", "cpu", "--drafter", "none") as server:
        yield server


@pytest.fixture
def serve(tiny, tmp_path, monkeypatch):
    """Starts a scripted server on a thread of this process, where its limits can be set and its engine looked at."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setattr("laguna_core.engine.engine.Output", scripted_output(tmp_path))

    def start(
        api_key=None, reuse_replies=True, grace=0, concurrency=4, origins=(), max_context=None, kv_pool=None, **limits
    ):
        engine = engine_for(tiny, concurrency=concurrency, max_context=max_context, kv_pool=kv_pool)
        limits = Limits(**limits)
        listener = stack.enter_context(listen("127.0.0.1", 0, api_key, limits))
        server = Server(engine, listener, Policy(api_key, reuse_replies, grace, limits=limits, origins=origins))
        it = SimpleNamespace(server=server, engine=engine, url=url_of(listener), folder=tmp_path, raised=[])
        it.address = listener.getsockname()
        it.script, it.prompts, it.replies = (f.__get__(it) for f in (Process.script, Process.prompts, Process.replies))
        it.script()
        offer = ExitStack()
        board = Board(it.url, engine.setup.settings, server.policy)
        board.describe(engine.setup)
        board.server = server
        offer.enter_context(offered(board))

        def run():
            with offer:
                try:
                    server.run()
                except Exception as error:
                    it.raised.append(error)

        it.thread = threading.Thread(target=run)
        it.thread.start()
        stack.callback(it.thread.join)
        stack.callback(server.stop)
        return it

    with ExitStack() as stack:
        yield start
