import copy

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_modules.phases import Phase
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import OptimSettings
from lightning_modules.training.optimiser import make_optimiser
from retort.config.composition import compose_config
from retort.config.overrides import parse_overrides
from retort.experiment import build
from retort_core.errors import UserError
from tests.marks import for_release
from tests.retort.ideas import method
from tests.retort.real_runs import SMALL
from tests.small_models import quiet_trainer, small_setup, train

MUON = OptimSettings(algorithm="muon", lr=0.05, weight_decay=0.1, betas=[0.8, 0.9], eps=1e-3)


def optim_settings(*words):
    return compose_config(parse_overrides(list(words)))["optim"]


def names_by_group(module, optimiser):
    names = {weight: name for name, weight in module.named_parameters()}
    return {group["name"]: [names[weight] for weight in group["params"]] for group in optimiser.param_groups}


def one_step(*settings):
    """Give the method, the names of the weights in each group, and the names of the weights that moved."""
    module, data = build(*SMALL, "data.limit=2", "optim=muon", *settings)
    before, trainer = copy.deepcopy(module.state_dict()), quiet_trainer(max_steps=2, limit_val_batches=0)
    trainer.fit(module, data)
    moved = {name for name, weight in module.named_parameters() if not torch.equal(weight, before[name])}
    return module, names_by_group(module, trainer.optimizers[0]), moved


def orthogonalised(matrix):
    """The Newton-Schulz iteration is this polynomial, applied five times to each singular value."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


def test_hidden_matrices_follow_muons_equations_in_float32_and_the_rest_follow_adamw():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 11))
    special = {"params": model[2].parameters(), "lr": 0.5, "weight_decay": 0.3, "betas": (0.5, 0.9)}
    optimiser = make_optimiser(model, [special], MUON, fused=True, vocabulary_size=11)
    expected = copy.deepcopy(model)
    groups = [
        {"params": [expected[0].weight, expected[3].weight], "weight_decay": 0.1},
        {"params": [expected[1].bias, expected[3].bias]},
        {"params": [expected[2].bias], "lr": 0.5, "betas": (0.5, 0.9)},
    ]
    adamw = torch.optim.AdamW(groups, lr=0.05, betas=(0.8, 0.9), eps=1e-3, weight_decay=0)
    hidden = {expected[1].weight: (0.05, 0.1, 0.8), expected[2].weight: (0.5, 0.3, 0.5)}
    momenta = dict.fromkeys(hidden, 0)
    for _ in range(3):
        for weight, twin in zip(model.parameters(), expected.parameters(), strict=True):
            weight.grad = twin.grad = torch.randn_like(weight)
        optimiser.step()
        adamw.step()
        for weight, (rate, decay, beta) in hidden.items():
            momenta[weight] = beta * momenta[weight] + weight.grad
            update = 0.2 * 6**0.5 * orthogonalised(weight.grad + beta * momenta[weight])
            weight.data = (1 - rate * decay) * weight.data - rate * update
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("model", ["hdld", *for_release("adalabel", "hred", "nexus")])
def test_muon_gets_no_embedding_or_output_layer(model):
    module, groups, moved = one_step(f"model={model}")
    rows_of_tables = {len(part.weight) for part in module.modules() if isinstance(part, nn.Embedding)}
    matrices = {name: weight for name, weight in module.named_parameters() if weight.ndim == 2}
    hidden = {name for name, weight in matrices.items() if len(weight) not in rows_of_tables}
    assert set(groups["main_muon"]) == hidden <= moved
    assert set(groups["main"]) == matrices.keys() - hidden


def test_a_methods_parameter_group_keeps_its_share_of_the_scheduled_rate():
    module, groups, _ = one_step(method("Grouped"), "optim.lr=0.01", "optim.warmup_steps=4")
    rates = {group["name"]: group["lr"] for group in module.trainer.optimizers[0].param_groups}
    assert rates["main"] == rates["main_muon"] == pytest.approx(0.0075)
    assert rates["encoder_no_decay"] == rates["encoder_muon"] == pytest.approx(0.00075)
    assert len(groups["encoder_muon"]) == 6 and all(".encoder." in name for name in groups["encoder_muon"])


def test_with_lora_muon_trains_the_adapters_and_adamw_the_new_tokens(causal_folders):
    pretrained = f"model.pretrained={causal_folders['llama']}"
    _, groups, moved = one_step("model=gpt", pretrained, "lora=default", "lora.rank=2", "data.labels=true")
    assert all(".lora_" in name for name in groups["main_muon"]) and len(groups["main_muon"]) == 2 * 2 * 7
    assert groups["main"] and all("trainable_tokens" in name for name in groups["main"])
    assert moved == {*groups["main"], *groups["main_muon"]}


def test_a_phase_chooses_its_algorithm_and_trains_only_its_modules():
    class DecoderLayersFirst(Seq2Seq):
        def configure_phases(self):
            first = Phase("layers", [self.backbone.decoder.layers], optim={"algorithm": "muon"})
            return [first, Phase("all", [self])]

    backbone, data = small_setup(limit=2)
    module, muon_weights = DecoderLayersFirst(backbone, OptimSettings()), {}
    for phase in ("layers", "all"):
        module.begin_phase(phase)
        train(module, data, steps=1)
        muon_weights[phase] = names_by_group(module, module.trainer.optimizers[0]).get("main_muon", [])
    assert len(muon_weights["layers"]) == 20 and not muon_weights["all"]
    assert all(".decoder.layers." in name for name in muon_weights["layers"])


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_takes_nearly_the_steps_of_float32(precision):
    backbone, data = small_setup(limit=2)
    # On a CPU, Lightning would replace float16 by bfloat16, and so never scale the gradients.
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if precision == "16-mixed" else None
    updates = []
    for plugins in ([], [MixedPrecision(precision, "cpu", scaler)]):
        module = train(Seq2Seq(copy.deepcopy(backbone), MUON), data, steps=1, plugins=plugins)
        updates.append(module.backbone.decoder.layers[0].fc1.weight - backbone.decoder.layers[0].fc1.weight)
    exact, mixed = updates
    assert mixed.dtype == torch.float32 and 0 < (mixed - exact).norm() < 0.2 * exact.norm()


def test_a_float16_overflow_skips_the_step_of_both_algorithms():
    backbone, data = small_setup(limit=2)
    before, scaler = copy.deepcopy(backbone.state_dict()), torch.amp.GradScaler("cpu", init_scale=2.0**60)
    train(Seq2Seq(backbone, MUON), data, steps=1, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    assert scaler.get_scale() == 2.0**59
    torch.testing.assert_close(backbone.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    "choices", [["model=transformer"], ["data=dailydialog", "model=gpt", "lora=default"]]
)
def test_choosing_muon_changes_no_other_setting(choices):
    assert optim_settings(*choices, "optim=muon") == optim_settings(*choices) | {"algorithm": "muon"}
    assert optim_settings(*choices, "optim=adamw") == optim_settings(*choices) | {"algorithm": "adamw"}


def test_a_preset_can_choose_muon_in_its_defaults_list(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/fast.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /optim: muon\n"
    )
    assert compose_config({"experiment": "fast"}, tmp_path)["optim"] == optim_settings("optim=muon")


@pytest.mark.parametrize("preset", ["hdld_dailydialog", "mbart_en-en", "mt5_en-en"])
def test_the_papers_presets_keep_adamw(preset):
    assert optim_settings(f"experiment={preset}")["algorithm"] == "adamw"


def test_an_unknown_algorithm_is_refused():
    with pytest.raises(UserError, match=r"optim\.algorithm.*muon"):
        optim_settings("optim.algorithm=lion")
