"""`chat` and `run` through the user's own server."""

import json
import os
import threading

import msgspec
import pytest
from click.testing import CliRunner

from laguna_cli.main import main
from laguna_cli.remote.client import find_server
from laguna_cli.remote.registry import folder, published, running
from laguna_core.settings import Settings
from tests.serve.scripted import rule
from tests.serve.wire import until

ROWS = "".join(json.dumps({"prompt": "x" * 150 + str(n), "max_tokens": 6, "seed": n}) + "\n" for n in range(6))


@pytest.fixture
def laguna(tiny):
    def invoke(*arguments, stdin=ROWS):
        flags = ["-m", str(tiny), "--device", "cpu", "--drafter", "none"]
        return CliRunner().invoke(main, [arguments[0], *flags, *arguments[1:]], input=stdin, catch_exceptions=False)

    return invoke


def test_run_gives_the_same_results_and_loads_nothing(serve, laguna, monkeypatch):
    it, asked = serve(), []
    alone = laguna("run", "-", "--token-ids", "--no-server")
    assert "server" not in alone.stderr
    submit = it.engine.submit
    monkeypatch.setattr(it.engine, "submit", lambda request: asked.append(request.cache) or submit(request))
    monkeypatch.setattr("laguna_core.load.load", None)
    served = laguna("run", "-", "--token-ids")
    assert f"Using the server at {it.url}" in served.stderr and asked == ["prompts"] * 6
    results = [
        [(row["token_ids"], row["laguna"]) for row in map(json.loads, each.stdout.splitlines())]
        for each in (alone, served)
    ]
    assert results[0] == results[1] and len(results[0]) == 6


def test_a_chats_next_call_finds_its_turns_cached(serve, laguna, monkeypatch):
    serve().script(rule("Hm.</think>Yes, 東."))
    monkeypatch.setattr("laguna_core.load.load", None)
    first, second = (json.loads(laguna("chat", "x" * 200, "--session", "a", "--json", stdin="").stdout) for _ in "12")
    assert (second["text"], second["reasoning"]) == ("Yes, 東.", "Hm.")
    assert second["usage"]["cached_tokens"] >= first["usage"]["prompt_tokens"] + first["usage"]["completion_tokens"] - 1


def test_a_run_whose_server_stops_keeps_its_rows_for_the_next(serve, laguna, tmp_path):
    it = serve(concurrency=1)
    it.script(rule("a" * 9, when="x2", pause=0.2))
    threading.Thread(target=lambda: (until(lambda: len(it.prompts()) == 3), it.server.stop())).start()
    (tmp_path / "in.jsonl").write_text(ROWS)
    stopped = laguna("run", str(tmp_path / "in.jsonl"), "-o", str(out := tmp_path / "out.jsonl"))
    assert stopped.exit_code == 3 and "The server was stopped" in stopped.stderr
    assert [json.loads(line)["finish_reason"] for line in out.read_text().splitlines()] == ["length"] * 2


def test_a_server_with_other_settings_is_named_and_not_used(serve, tiny, capsys):
    serve()
    [entry], same = running(), {"model": str(tiny), "device": "cpu", "drafter": "none"}
    assert entry.differences(Settings(**same, dtype="float32", max_context=4096, concurrency=9)) == []
    assert find_server(Settings(**same, max_context=512), "chat") is None
    assert "has --max-context 4096, so this command loads its own model" in capsys.readouterr().err
    with published(msgspec.structs.replace(entry, chosen=entry.chosen | {"device": "cuda:0"})):
        assert find_server(Settings(model="smol"), "chat") is None
    assert "holds cuda:0. Stop it to free the memory" in capsys.readouterr().err
    assert msgspec.structs.replace(entry, identity="old").differences(Settings(**same))


def test_only_a_private_file_of_a_live_server_counts(serve):
    serve()
    [path], [entry] = folder().iterdir(), running()
    assert (path.stat().st_mode & 0o777, os.stat(os.path.dirname(entry.socket)).st_mode & 0o777) == (0o600, 0o700)
    (stale := folder() / "killed.json").write_bytes(path.read_bytes())
    stale.chmod(0o600)
    assert running() == [entry] and not stale.exists()
    path.chmod(0o644)
    assert running() == []
