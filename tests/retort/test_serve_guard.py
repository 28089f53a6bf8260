"""The server's safe defaults. Every server here listens on the loopback address."""

import json
import os
from contextlib import closing

import openai
import pytest

from retort.cli import main
from retort.serving.guard import MAX_BODY_BYTES
from retort.trained import TrainedRun
from tests.retort.servers import as_messages, ask, client_of, send, serving, serving_here, status_and_error

CHAT = {"model": "parrot", "messages": as_messages(["Hello"])}


@pytest.fixture(scope="module")
def client(small_run):
    with serving_here(parrot=TrainedRun(small_run.path, system="parrot")) as (_, client):
        yield client


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        # After DNS rebinding, the browser believes that the page and the server are the same site.
        {"Host": "other.example", "Origin": "http://other.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "localhost.other.example"},
        {"Host": "127.0.0.1.other.example:8000"},
        {"Host": "[::1"},
    ],
)
def test_other_sites_pages_are_refused(client, headers):
    assert status_and_error(send(client, CHAT, headers=headers))[0] == 403
    assert status_and_error(send(client, path="/v1/models", headers=headers))[0] == 403


@pytest.mark.parametrize("host", ["localhost:8000", "127.0.0.1:9", "[::1]:8000", "LocalHost"])
def test_the_servers_own_page_is_answered_under_any_loopback_name(client, host):
    for headers in ({"Origin": f"http://{host}"}, {"Sec-Fetch-Site": "same-origin"}):
        assert status_and_error(send(client, CHAT, headers=headers | {"Host": host})) == (200, None)


def test_a_response_cannot_be_framed_or_read_as_html(client):
    text = "<script>alert(1)</script>"
    with closing(send(client, CHAT | {"messages": as_messages([text])})) as connection:
        response = connection.getresponse()
        assert json.load(response)["choices"][0]["message"]["content"] == text
    assert response.headers["Content-Type"] == "application/json"
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
    assert "Access-Control-Allow-Origin" not in response.headers
    assert [status_and_error(send(client, path=path))[0] for path in ("/docs", "/openapi.json")] == [404, 404]


def test_a_large_body_is_refused_before_it_has_all_arrived(client):
    declared = send(client, b"", headers={"Content-Length": str(MAX_BODY_BYTES + 1)})
    chunked = send(client, b"", headers={"Transfer-Encoding": "chunked"})
    chunked.send(b"%x\r\n" % (2 * MAX_BODY_BYTES) + b" " * (MAX_BODY_BYTES + 1))
    for connection in (declared, chunked):
        assert status_and_error(connection) == (413, "A request may have at most 1,000,000 bytes.")
    assert status_and_error(send(client, json.dumps(CHAT).ljust(MAX_BODY_BYTES))) == (200, None)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"\xff\xfe\xfd", 400),
        (b"[]", 400),
        (b"[" * 100_000, 400),
        (json.dumps(CHAT | {"temperature": float("nan")}), 400),
        (json.dumps(CHAT | {"task": "\ud83d"}), 400),
        (json.dumps(CHAT | {"model": "\ud83d"}), 404),
    ],
    ids=["cut", "not UTF-8", "list", "deep", "NaN", "half an emoji", "half an emoji as the model"],
)
def test_a_malformed_body_gets_an_error_in_json(client, body, status):
    given, message = status_and_error(send(client, body))
    assert given == status and message


def test_a_form_is_refused(client):
    assert status_and_error(send(client, CHAT, headers={"Content-Type": "text/plain"}))[0] == 415


@pytest.mark.parametrize("token", [[], ["--token", ""]])
def test_another_address_without_a_token_is_refused_before_any_socket_opens(monkeypatch, capsys, token):
    monkeypatch.setattr("socket.create_server", lambda *_, **__: pytest.fail("A socket was opened."))
    monkeypatch.delenv("RETORT_SERVE_TOKEN", raising=False)
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "runs/any", "--host", "0.0.0.0", *token])
    assert "RETORT_SERVE_TOKEN" in capsys.readouterr().err


def test_a_port_in_use_is_a_clear_error(client, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "runs/any", "--port", str(client.base_url.port)])
    assert "Cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_with_a_token_every_request_needs_it(small_run):
    name, environment = f"{small_run.path.name}:parrot", os.environ | {"RETORT_SERVE_TOKEN": "s3cret"}
    with (
        serving(f"{small_run.path}:parrot", env=environment) as address,
        client_of(address, "s3cret") as client,
    ):
        assert ask(client, name, ["Hello"]) == "Hello"
        for wrong in ("s3cre", "s3cret2"):
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key=wrong).models.list()
        for path in ("/v1/models", "//v1/models", "/static/../v1/models"):
            assert status_and_error(send(client, path=path))[0] in (401, 404)
        assert status_and_error(send(client, CHAT))[0] == 401
        known = {"Authorization": "Bearer s3cret", "Host": "lab.example"}
        assert status_and_error(send(client, path="/v1/models", headers=known)) == (200, None)
        foreign = known | {"Origin": "https://other.example"}
        assert status_and_error(send(client, path="/v1/models", headers=foreign))[0] == 403
