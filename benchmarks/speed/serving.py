"""`retort serve` with kNN, for one client and for 16, against `transformers serve` without kNN.

Both servers run the same distilgpt2, in float32, on the same DailyDialog contexts. Each client is the
official `openai` client, and sends its next request as soon as it has a reply.
"""

import asyncio
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from openai import APIConnectionError, AsyncOpenAI, OpenAI
from transformers import GenerationConfig

from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retrieval.datastore import Datastore
from speed.measuring import DEVICE, Figures

CLIENTS = 16
USUAL_TOKENS = 16  # about the mean length of DailyDialog's responses
LONG_TOKENS = 64  # the run's `decode.max_tokens`
_START_SECONDS = 600
_STOCK_COMMAND = ("transformers.cli.transformers", "serve", f"--device={DEVICE.type}")
# Continuous batching is the fastest mode. Without --cb-num-blocks, its cache takes most of the memory.
_STOCK_OPTIONS = (
    "--continuous-batching",
    "--cb-block-size=32",
    "--cb-num-blocks=512",
    "--cb-max-batch-tokens=512",
)

Chat = list[dict[str, str]]


def compare_serving(run: RunFolder, requests: int) -> Figures:
    """Compare the throughput for replies of a usual length, long replies, and replies that end naturally."""
    queries = open_run(run.path).queries("test")
    chats = [queries[row].messages for row in np.random.default_rng(0).permutation(len(queries))[:requests]]
    workloads = [(chats, USUAL_TOKENS), (chats[:CLIENTS], LONG_TOKENS)]
    command, name = ["retort", "serve", str(run.path)], run.path.name
    # The server caps this minimum at a request's `max_tokens`, so every reply has exactly `max_tokens`.
    with _server([*command, f"decode.min_tokens={LONG_TOKENS}"]) as url:
        usual, long = (_many_clients_against_one(url, name, *workload) for workload in workloads)
    with _export_without_eos(run) as export, _server([*_STOCK_COMMAND, export, *_STOCK_OPTIONS]) as url:
        for figures, workload in zip((usual, long), workloads, strict=True):
            figures["baseline"] = _throughput(url, export, *workload, CLIENTS)
            figures["ratio"] = _ratio(figures["ours"], figures["baseline"])
    # A batch empties as its replies end, so replies of unequal lengths gain less from batching.
    with _server(command) as url:
        natural = _many_clients_against_one(url, name, chats, None)
    keys = len(Datastore(run.datastores / "en"))
    return usual | {"keys": keys, "long_replies": long, "natural_lengths": natural}


def _many_clients_against_one(url: str, model: str, chats: Sequence[Chat], max_tokens: int | None) -> Figures:
    one, many = (_throughput(url, model, chats, max_tokens, clients) for clients in (1, CLIENTS))
    return {"clients_ratio": _ratio(many, one), "ours": many, "ours_one_client": one}


def _ratio(figures: Figures, other: Figures) -> float:
    return figures["replies_per_second"] / other["replies_per_second"]


@contextmanager
def _export_without_eos(run: RunFolder) -> Iterator[str]:
    """Export the run's model with an end token that it never writes, so that every reply has full length.

    This stands in for a minimum length, which the continuous batching of `transformers` does not support.
    """
    with TemporaryDirectory() as scratch:
        folder = f"{scratch}/model"
        command = [sys.executable, "-m", "retort", "export", str(run.path), folder]
        subprocess.run(command, stdout=sys.stderr, check=True)
        config = GenerationConfig.from_pretrained(folder)
        config.eos_token_id = len(open_run(run.path).tokenizer)  # one past the last id
        config.save_pretrained(folder)
        yield folder


@contextmanager
def _server(module_and_arguments: Sequence[str]) -> Iterator[str]:
    """Start a server on a free port, and yield its URL once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *module_and_arguments, "--host=127.0.0.1", f"--port={port}"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=offline) as process:
        try:
            _wait_for(f"http://127.0.0.1:{port}/v1", process)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


def _wait_for(url: str, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _START_SECONDS
    with OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(APIConnectionError):
                client.models.list()
                return
            time.sleep(0.2)
    raise RuntimeError(f"{process.args!r} did not start.")


def _throughput(url: str, model: str, chats: Sequence[Chat], max_tokens: int | None, clients: int) -> Figures:
    """Time greedy replies to all of `chats`, after one request per client to warm up."""
    limit = {"max_tokens": max_tokens} if max_tokens else {}

    async def ask_all(client: Any, some_chats: Sequence[Chat]) -> list[Any]:
        remaining, usages = iter(some_chats), []

        async def ask_in_turn() -> None:
            for chat in remaining:
                answer = await client.chat.completions.create(
                    model=model, messages=chat, temperature=0, **limit
                )
                usages.append(answer.usage)

        await asyncio.gather(*(ask_in_turn() for _ in range(clients)))
        return usages

    async def measure() -> Figures:
        async with AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            # Warm up on other prompts, so that the timed ones are not in a server's prefix cache.
            await ask_all(client, [[{"role": "user", "content": f"{n} , please ."}] for n in range(clients)])
            start = time.perf_counter()
            usages = await ask_all(client, chats)
            seconds = time.perf_counter() - start
        return {
            "replies": len(usages),
            "replies_per_second": len(usages) / seconds,
            "tokens_per_prompt": float(np.mean([usage.prompt_tokens for usage in usages])),
            "tokens_per_reply": float(np.mean([usage.completion_tokens for usage in usages])),
        }

    return asyncio.run(measure())
