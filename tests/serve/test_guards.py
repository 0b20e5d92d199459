"""Who is refused, and what a client that goes wrong costs the others."""

import json
import socket
from contextlib import closing
from http.client import HTTPResponse

import psutil
import pytest
from click.testing import CliRunner

from laguna_cli.main import main
from tests.serve.scripted import rule, serving
from tests.serve.wire import CHAT, MESSAGES, begin, body_for, fetch, read, until

SHORT = body_for(CHAT, max_tokens=1)
ENDLESS = rule("</think>" + "a" * 3000, when="endless", pause=0.01)


def jobs(it):
    return len(it.server.dispatcher.open_jobs())


def test_a_web_page_is_refused(serve):
    it = serve()
    for host in ("localhost:8000", "127.0.0.1", "[::1]:80", "LOCALHOST."):
        assert fetch(it.url, CHAT, SHORT, {"Host": host}).status == 200
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:80", "localhost@example.com", ""):
        assert fetch(it.url, "/health", None, {"Host": host}).status == 403
    for origin in ("https://example.com", "null", "http://localhost:3000"):
        answer = fetch(it.url, CHAT, SHORT, {"Origin": origin})
        assert answer.status == 403
        assert "access-control-allow-origin" not in answer.headers
    assert fetch(it.url, "/", method="HEAD").status == 200
    assert (fetch(it.url, CHAT).status, fetch(it.url, "/chat/completions", SHORT).status) == (405, 404)


def preflight(it, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    return fetch(it.url, CHAT, headers={"Origin": origin, **asked}, method="OPTIONS")


@pytest.mark.parametrize("stream", [False, True])
def test_any_origin_is_served_if_it_has_the_key(serve, stream):
    it = serve(api_key="sesame")
    origin = "app://notes.example"
    allowed = preflight(it, origin)
    assert (allowed.status, allowed.headers["access-control-allow-headers"]) == (200, "authorization,x-stainless-os")
    for key, status in (("sesame", 200), ("wrong", 401)):
        answer = fetch(it.url, CHAT, SHORT | {"stream": stream}, {"Origin": origin, "x-api-key": key})
        assert (answer.status, answer.headers["access-control-allow-origin"]) == (status, origin)


def test_without_a_key_only_the_allowed_origins_are_served(serve):
    it = serve(origins=("http://notes.example:3000", "chrome-extension://*"))
    for origin in ("http://notes.example:3000", "chrome-extension://abc"):
        assert preflight(it, origin).status == 200
        assert fetch(it.url, CHAT, SHORT, {"Origin": origin}).headers["access-control-allow-origin"] == origin
    for origin in ("http://notes.example:30001", "http://notes-example:3000", "https://chrome-extension.example"):
        for answer in (preflight(it, origin), fetch(it.url, CHAT, SHORT, {"Origin": origin})):
            assert answer.status == 403
            assert "--allow-origin" in answer.text
            assert "access-control-allow-origin" not in answer.headers


def test_a_key_is_needed_everywhere_but_at_health(serve):
    it = serve(api_key="sesame")
    for headers in ({}, {"Authorization": "Bearer sesam"}, {"Authorization": "sesame"}, {"x-api-key": "s\xe9same"}):
        assert fetch(it.url, MESSAGES, SHORT, headers).json["error"]["type"] == "authentication_error"
    for headers in ({"Authorization": "Bearer sesame"}, {"x-api-key": "sesame"}):
        assert fetch(it.url, CHAT, SHORT, headers).status == 200
    assert [fetch(it.url, route).status for route in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]


def test_a_bad_address_is_refused_before_any_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, named in [
            (["--host", "0.0.0.0"], "Add --api-key"),
            (["--host", ""], "Add --api-key"),
            (["--allow-origin", "localhost:3000"], "such as http://localhost:3000"),
            (["--api-key", ""], "printable ASCII"),
            (["--port", str(taken.getsockname()[1])], "is in use"),
        ]:
            result = CliRunner().invoke(main, ["serve", "-m", "no such model", *flags])
            assert result.exit_code == 2
            assert named in result.stderr


def test_bodies_are_limited_in_size_and_nesting(serve):
    it = serve(body=300_000)
    assert fetch(it.url, CHAT, b"", {"Content-Length": "300001"}).status == 413  # without waiting for it
    assert fetch(it.url, CHAT, iter([b" " * 200_000] * 2)).status == 413  # in chunks
    for depth, status in ((127, 200), (128, 413), (100_000, 413)):
        nested = json.dumps(SHORT)[:-1] + ', "metadata": ' + "[" * depth + "]" * depth + "}"
        assert fetch(it.url, CHAT, nested.encode()).status == status
    for bad in (b"", b"[]", b"{", b'{"a": NaN}', b'{"a": 1e999}', b'{"a": "\xff"}'):
        assert fetch(it.url, CHAT, bad).json["error"]["code"] == "invalid_json"
    assert fetch(it.url, CHAT, json.dumps(SHORT).encode("utf-8-sig")).status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_a_client_goes(serve, stream):
    it = serve(requests=2, concurrency=1)
    it.script(ENDLESS)
    clients = [begin(it.url, CHAT, body_for(CHAT, "endless", stream=stream)) for _ in range(2)]
    until(lambda: jobs(it) == 2)
    refused = fetch(it.url, CHAT, SHORT)
    assert (refused.status, refused.headers["retry-after"], fetch(it.url, "/health").status) == (429, "1", 200)
    for client in clients:
        client.close()
    until(lambda: jobs(it) == 0)
    assert max(reply["completion_tokens"] for reply in it.replies()) < 3000
    assert fetch(it.url, CHAT, SHORT).status == 200


def test_a_client_that_stops_sending_is_dropped_and_holds_no_place(serve):
    it = serve(patience=0.5, requests=1)
    with socket.create_connection(it.address) as mute, socket.create_connection(it.address) as stalled:
        stalled.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode())
        assert fetch(it.url, CHAT, SHORT).status == 200
        (response := HTTPResponse(stalled)).begin()
        assert (read(response).status, mute.recv(1)) == (408, b"")


def test_half_of_a_second_requests_headers_is_not_waited_for(serve):
    it = serve(patience=0.2)
    with closing(begin(it.url, "/health")) as connection:
        read(connection.getresponse())
        connection.sock.sendall(b"GET /health HT")
        assert connection.sock.recv(1) == b""


def test_a_bug_is_an_error_of_that_protocol_and_shows_no_prompt(serve, capsys):
    it = serve()
    it.server.service.prepare = lambda asked, caller: {}[asked.fields.messages[0]["content"]]
    answer = fetch(it.url, MESSAGES, SHORT)
    it.server.stop()
    it.thread.join()
    assert (answer.status, answer.json["error"]["type"]) == (500, "api_error")
    assert "KeyError" in (said := capsys.readouterr().err)
    assert "Hello" not in said


def test_a_client_that_stops_reading_loses_its_sequence(serve):
    it = serve(patience=0.3, keep_alive=0.001)
    it.script(ENDLESS)
    body = json.dumps(body_for(CHAT, "endless", stream=True))
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        deaf.connect(it.address)
        deaf.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        until(it.replies)
    assert it.replies()[0]["completion_tokens"] < 3000


def test_a_reply_that_outlasts_the_grace_is_an_error_and_not_a_short_reply(serve):
    it = serve(grace=0.1)
    it.script(ENDLESS)
    whole, streamed = (begin(it.url, CHAT, body_for(CHAT, "endless", stream=stream)) for stream in (False, True))
    until(lambda: jobs(it) == 2)
    it.server.stop()
    assert read(whole.getresponse()).status == 503
    assert read(streamed.getresponse()).events[-1]["error"]["code"] == "shutting_down"


def test_a_fault_of_the_device_reaches_the_client_and_ends_the_server(serve):
    it = serve()

    def fail(batch):
        raise RuntimeError("CUDA error: an illegal memory access")

    it.engine.runner.launch = fail
    answer = fetch(it.url, CHAT, SHORT)
    it.thread.join()
    assert answer.status == 500
    assert "illegal memory" in answer.text
    assert it.raised == [it.engine.fault]


def test_a_foreground_server_ends_with_its_engines_process(tiny, tmp_path):
    with serving(tmp_path, "-m", tiny, "--device", "cpu", "--drafter", "none") as server:
        server.script(ENDLESS)
        with closing(begin(server.url, CHAT, body_for(CHAT, "endless"))) as connection:
            until(server.prompts)
            (engine,) = psutil.Process(server.process.pid).children()
            engine.kill()
            answer = read(connection.getresponse())

        assert answer.status == 503
        assert "the server ends" in answer.text
        assert server.process.wait() == 3
        assert "ended by signal 9. Check that memory" in server.log()
        assert "Traceback" not in server.log()
