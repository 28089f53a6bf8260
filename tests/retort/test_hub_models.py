"""Models from the Hub, which a local server stands in for: revisions, gated models and a lost network."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from evaluation.pretrained import load_pretrained
from lightning_modules.backbones.pretrained import pretrained_config, pretrained_model, pretrained_tokenizer
from lightning_modules.seq2seq import Seq2Seq
from retort.experiment import build
from retort.run.folder import RunFolder
from retort_core.errors import UserError
from tests.retort.real_runs import resume_here, train_here, weights

NAME, FIRST, SECOND = "lab/model", "a" * 40, "b" * 40
RUN = ["model=gpt", f"model.pretrained={NAME}", "knn=none", "data.limit=2", "decode.max_tokens=2"]
FROZEN = "transformer.wpe.weight"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.commits`, a folder for each, under the branches and tags of `server.refs`."""

    def do_GET(self):
        api, _, rest = urlsplit(self.path).path.partition(NAME)
        _, action, revision, *file = (rest or "/revision/main").split("/", 3)
        commit = self.server.refs.get(revision, revision)
        folder = self.server.commits.get(commit)
        if folder is None:
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif action == "revision":
            self.answer(200, json.dumps({"id": NAME, "sha": commit}).encode())
        elif self.server.gated and api == "/":
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif file and not (folder / file[0]).exists():
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif action == "tree":
            entries = [
                {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": digest(path)}
                for path in folder.iterdir()
            ]
            self.answer(200, json.dumps(entries).encode())
        else:
            path = folder / file[0]
            self.answer(200, path.read_bytes(), {"X-Repo-Commit": commit, "ETag": digest(path)})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@pytest.fixture
def hub(causal_folders, tmp_path, monkeypatch):
    """The second commit has other weights than the first, in two formats."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    later = shutil.copytree(causal_folders["gpt2"], tmp_path / "later")
    doubled = {name: 2 * weight for name, weight in load_file(later / "model.safetensors").items()}
    save_file(doubled, later / "model.safetensors")
    torch.save(doubled, later / "pytorch_model.bin")
    server.commits = {FIRST: causal_folders["gpt2"], SECOND: later}
    server.refs, server.gated = {"main": SECOND, "1.0": FIRST}, False
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def first_weights(hub):
    return load_file(hub.commits[FIRST] / "model.safetensors")[FROZEN]


@pytest.mark.parametrize("load", [pretrained_config, load_pretrained])
def test_a_gated_models_error_keeps_its_link(hub, load):
    hub.gated = True
    with pytest.raises(UserError, match=r"gated.*https://huggingface\.co/lab/model"):
        load(NAME)


def test_a_revision_chooses_the_weights(hub):
    method, _ = build(*RUN, "data.tasks=en-en", "model.revision=1.0")
    assert torch.equal(method.backbone.model.get_parameter(FROZEN), first_weights(hub))
    with pytest.raises(UserError, match="absent is not a valid git identifier"):
        build(*RUN, "model.revision=absent")
    with pytest.raises(UserError, match=r"model\.revision needs .* a Hub id"):
        build("model=gpt", f"model.pretrained={hub.commits[FIRST]}", "model.revision=1.0")


@pytest.mark.usefixtures("without_report")
@pytest.mark.release
def test_a_run_records_its_commit_and_resumes_from_it_after_the_branch_has_moved(hub, tmp_path, monkeypatch):
    hub.refs["main"], run = FIRST, RunFolder(tmp_path / "run")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Seq2Seq, "on_train_batch_start", lambda self, *_: 1 / (self.global_step - 2) and None)
        train_here(run.path, *RUN, "lora=default", "trainer.checkpoint_minutes=0")
    hub.refs["main"] = SECOND
    resume_here(run)
    assert torch.equal(weights(run.best_checkpoint)[FROZEN], first_weights(hub))
    assert run.read_record()["model_commit"] == FIRST


def test_files_that_are_not_cached_are_blamed_on_the_network(hub, monkeypatch):
    config = pretrained_config(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for load in (pretrained_tokenizer, load_pretrained, lambda name: pretrained_model(name, config)):
        with pytest.raises(UserError, match="Hub cannot be reached"):
            load(NAME)


def test_a_downloaded_model_loads_without_the_hub(hub, tmp_path, monkeypatch):
    from retort_core.hub import commit_of, download

    download(NAME)
    assert not list((tmp_path / "cache").rglob("*.bin"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    download(NAME)
    assert commit_of(NAME) == SECOND
    model = pretrained_model(NAME, pretrained_config(NAME, SECOND), SECOND)
    assert torch.equal(model.get_parameter(FROZEN), 2 * first_weights(hub))
    assert len(pretrained_tokenizer(NAME, SECOND)) == model.config.vocab_size
