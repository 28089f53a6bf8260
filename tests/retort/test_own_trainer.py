"""Retort's module and data under a Trainer that the user makes."""

import csv
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from evaluation.counts import score_replies
from lightning_modules.methods.hdld.module import Hdld
from lightning_modules.seq2seq import Seq2Seq
from retort.experiment import build
from retort_core.errors import UserError
from tests.marks import for_release
from tests.retort.ideas import Gate, Nested, NestedOptions, method
from tests.retort.real_runs import SMALL, curves, replies, train_here, weights
from tests.small_models import quiet_trainer


def assert_same_weights(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


def logged(logger, name):
    with Path(logger.log_dir, "metrics.csv").open() as table:
        return [float(row[name]) for row in csv.DictReader(table) if row[name]]


def test_epochs_are_real_and_the_logged_scores_are_those_of_the_predictions():
    class Seen(Callback):
        def on_train_epoch_start(self, *_):
            epochs.append([])

        def on_train_batch_start(self, trainer, module, step, _):
            epochs[-1] += [row for batch in step.batches for row in batch.rows.tolist()]

    epochs, (module, data) = (
        [],
        build(*SMALL, "optim.lr=0.02", "decode.min_tokens=4", "decode.no_repeat_ngram=1"),
    )
    trainer = quiet_trainer(max_epochs=2, callbacks=[Seen()])
    trainer.fit(module, data)
    assert [sorted(rows) for rows in epochs] == [list(range(len(data.examples["train"])))] * 2
    assert epochs[0] != epochs[1] and trainer.callback_metrics["valid/perplexity"] < len(data.tokenizer)
    (scores,) = trainer.test(module, data, verbose=False)
    rows = [row for batch in trainer.predict(module, data) for row in batch]
    expected = score_replies([row.prediction for row in rows], [row.reference for row in rows], "en")
    assert {name: scores[f"test/model/en-en/all/{name}"] for name in expected} == pytest.approx(expected)
    assert expected["f1_char"] > 0


def test_it_takes_the_steps_of_a_run_whose_checkpoints_open_too(tmp_path, without_report):
    settings = ["model=hdld", "model.dual_layers=1", "knn=none", "data.limit=4"]
    run, (module, data) = train_here(tmp_path, *settings), build(*SMALL, *settings)
    quiet_trainer(max_steps=4).fit(module, data)
    assert_same_weights(module.state_dict(), weights(run.last_checkpoint))
    for opened in (Hdld, Seq2Seq):
        assert_same_weights(
            opened.load_from_checkpoint(run.last_checkpoint).state_dict(), module.state_dict()
        )
    batches = quiet_trainer().predict(Seq2Seq.load_from_checkpoint(run.best_checkpoint), data)
    assert sorted(row.prediction for batch in batches for row in batch) == sorted(replies(run))
    with pytest.raises(UserError, match="generator alone"):
        Hdld.load_from_checkpoint(run.best_checkpoint)


def test_stock_callbacks_stop_save_and_show_each_groups_rate(tmp_path):
    module, data = build(*SMALL, method("Grouped"), "optim.lr=0.01")
    logger, best = CSVLogger(tmp_path), ModelCheckpoint(monitor="valid/perplexity", mode="max")
    callbacks = [EarlyStopping("valid/perplexity", mode="max", patience=2), best, LearningRateMonitor("step")]
    trainer = quiet_trainer(
        max_steps=100, logger=logger, log_every_n_steps=1, callbacks=callbacks, enable_checkpointing=True
    )
    trainer.fit(module, data)
    perplexities = logged(logger, "valid/perplexity")
    assert trainer.current_epoch == 3 and perplexities == sorted(perplexities, reverse=True)
    (reopened,) = quiet_trainer().validate(
        Seq2Seq.load_from_checkpoint(best.best_model_path), data, verbose=False
    )
    assert reopened["valid/perplexity"] == pytest.approx(perplexities[0])
    rates = [0.01 * min((step + 1) / 2, (100 - step) / 98) for step in range(trainer.global_step)]
    assert logged(logger, "lr-AdamW/main") == pytest.approx(rates) == logged(logger, "train/lr")
    assert logged(logger, "lr-AdamW/encoder") == pytest.approx([rate / 10 for rate in rates])


def test_stock_callbacks_work_from_the_command_line(tmp_path, without_report):
    settings = [
        "callbacks=early_stopping,model_checkpoint,learning_rate_monitor",
        *("callbacks.early_stopping.min_delta=1000", "callbacks.early_stopping.patience=2"),
        *("callbacks.model_checkpoint.save_top_k=2", "trainer.log_every_n_steps=1", "knn=none"),
    ]
    run = train_here(
        tmp_path, *settings, "trainer.max_steps=40", "trainer.val_check_interval=2", "data.test_examples=4"
    )
    assert [record["step"] for record in curves(run) if "valid/perplexity" in record] == [2, 4, 6]
    ours, theirs = (
        [own[name] for own in curves(run) if name in own] for name in ("train/lr", "lr-AdamW/main")
    )
    assert ours == pytest.approx(theirs) and len(ours) == 6
    saved = sorted(run.callback_checkpoints.iterdir())
    assert [path.name for path in saved] == ["epoch=0-step=4.ckpt", "epoch=0-step=6.ckpt"]
    assert_same_weights(Seq2Seq.load_from_checkpoint(saved[-1]).state_dict(), weights(run.last_checkpoint))
    assert replies(run)


@pytest.mark.parametrize("every", [{"every_n_train_steps": 3}, *for_release({"every_n_epochs": 1})])
def test_a_resume_from_a_stock_checkpoint_ends_as_the_unbroken_fit(tmp_path, every):
    def fit(start=None, **arguments):
        module, data = build(*SMALL, "data.limit=5")
        quiet_trainer(max_epochs=3, **arguments).fit(module, data, ckpt_path=start)
        return module.state_dict()

    unbroken = fit(callbacks=[ModelCheckpoint(tmp_path, save_top_k=-1, **every)], enable_checkpointing=True)
    assert len(list(tmp_path.iterdir())) >= 3
    for path in tmp_path.iterdir():
        assert_same_weights(fit(path), unbroken)


def test_accumulated_steps_give_the_mean_of_their_gradients():
    class Gradients(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            found.append(torch.cat([weight.grad.flatten() for weight in module.parameters()]))

    found = []
    for steps, accumulated in ((2, 1), (1, 2)):
        module, data = build(*SMALL, "optim.lr=1e-30", "data.device_tokens=100")
        arguments = {
            "accumulate_grad_batches": accumulated,
            "callbacks": [Gradients()],
            "limit_val_batches": 0,
        }
        quiet_trainer(max_steps=steps, **arguments).fit(module, data)
    torch.testing.assert_close((found[0] + found[1]) / 2, found[2])


def test_options_are_typed_by_their_dataclass_and_saved_whole(tmp_path, without_report):
    settings = [
        method("Nested"),
        "model.gate.heads=8",
        "model.pattern=1:2",
        "model.sizes=3,4",
        "model.omitted=true",
    ]
    run = train_here(tmp_path, *settings, "knn=none", "data.limit=3")
    expected = NestedOptions(Gate(heads=8), "1:2", [3, 4], omitted=True)
    assert Nested.load_from_checkpoint(run.last_checkpoint).options == expected
    assert "gate:\n    heads: 8\n    scale: 1.0" in run.config.read_text()
    for bad, message in (
        ("model.gate.heads=many", r"model\.gate\.heads"),
        ("model.gate.head=1", "Did you mean"),
    ):
        with pytest.raises(UserError, match=message):
            build(*SMALL, method("Nested"), bad)


def test_a_long_source_is_checked_only_against_what_the_method_reads():
    assert build(*SMALL, "data.source_tokens=1000")[1].settings.source_tokens == 1000
    with pytest.raises(UserError, match="only 1024 positions"):
        build(*SMALL, "data.source_tokens=1025")
