import faiss
import numpy as np
import torch

from lightning_modules.callbacks import BuildIndex
from retort.experiment import build
from retrieval.datastore import Datastore
from retrieval.settings import KnnSettings
from tests.retort.real_runs import SMALL
from tests.small_models import quiet_trainer


def test_a_stock_trainer_leaves_an_index_in_which_each_training_token_finds_its_key(tmp_path):
    module, data = build(*SMALL, "data.limit=2", "data.tasks=en-en,en-de")
    quiet_trainer(max_steps=2, callbacks=[BuildIndex(tmp_path, KnnSettings(key_dtype="float32"))]).fit(
        module, data
    )
    assert module.training and sorted(path.parent.name for path in tmp_path.glob("*/*.faiss")) == ["de", "en"]
    forward = data.encoded("train").batch(np.flatnonzero(data.examples["train"].task == 1)).forward
    with torch.no_grad():
        states = Datastore(tmp_path / "de").transformed(
            module.eval().backbone.token_states(forward, "feed_forward").keys
        )
    index = faiss.read_index(str(tmp_path / "de" / "index.faiss"))
    distances, entries = index.search(states.numpy(), 1)
    assert index.ntotal == len(states) and distances.max() < 1e-3
    assert Datastore(tmp_path / "de").tokens[entries[:, 0]].tolist() == forward.target.tokens.tolist()


def test_a_fit_that_had_ended_is_indexed_when_it_is_resumed(tmp_path):
    module, data = build(*SMALL, "data.limit=2")
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(module, data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    quiet_trainer(max_steps=1, callbacks=[BuildIndex(tmp_path)]).fit(
        module, data, ckpt_path=tmp_path / "last.ckpt"
    )
    assert faiss.read_index(str(tmp_path / "en" / "index.faiss")).ntotal == len(Datastore(tmp_path / "en"))
