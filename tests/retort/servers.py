"""Real servers on a free port of the loopback address, and requests to them."""

import json
import re
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from threading import Thread

import uvicorn
from openai import OpenAI

from datamodules.queries import Query
from retort.serving.app import address_of, create_app, listen
from retort.serving.engine import Engine
from retort.serving.models import ServedModel
from retort.serving.protocol import openai_router
from tests.processes import TIMEOUT, Process

_ADDRESS = re.compile(r"http://127\.0\.0\.1:\d+(?=\D)")


@contextmanager
def server_process(*arguments, **options):
    """Start `retort serve`, and yield its process and address. `options` are those of `Process`."""
    with Process("retort", "serve", *arguments, "--port", "0", **options) as process:
        process.wait_until(lambda: _ADDRESS.search(process.output))
        yield process, _ADDRESS.search(process.output)[0]


@contextmanager
def serving(*arguments, **options):
    """Yield the server's address. OpenAI's clients need /v1 after it."""
    with server_process(*arguments, **options) as (_, address):
        yield address


@contextmanager
def serving_here(token=None, **trained_runs):
    """Serve TrainedRuns by name from a thread of this process. Yield the engine and the official client."""
    engine = Engine([ServedModel(name, trained, {}) for name, trained in trained_runs.items()])
    app = create_app([openai_router(engine)], token)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with listen("127.0.0.1", 0, token) as listener, client_of(address_of(listener), token) as client:
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield engine, client
        finally:
            server.should_exit = True
            thread.join()


def client_of(address, token=None):
    return OpenAI(base_url=f"{address}/v1", api_key=token or "none", max_retries=0, timeout=TIMEOUT)


def as_messages(context):
    return Query("en-en", tuple(context)).messages


def ask(client, model, context, stream=False, **options):
    """Return the text of the reply to a list of utterances."""
    answer = client.chat.completions.create(
        model=model, messages=as_messages(context), stream=stream, **options
    )
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in answer)
    return answer.choices[0].message.content


def send(client, body=None, path="/v1/chat/completions", headers=None):
    """Send a request that the official client would not, and return its open connection."""
    connection = HTTPConnection(client.base_url.host, client.base_url.port, timeout=TIMEOUT)
    body = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json", **(headers or {})}
    connection.request("GET" if body is None else "POST", path, body, headers)
    return connection


def status_and_error(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.load(response).get("error", {}).get("message")
