from dataclasses import replace

import numpy as np
import pytest
import torch

from datamodules.batch import Padded
from lightning_modules.backbones.starting_point import starting_shape
from lightning_modules.inference.generator import ConfiguredGenerator
from lightning_modules.methods.adalabel import AdaLabel
from lightning_modules.methods.hdld.module import Hdld, HdldOptions
from lightning_modules.methods.soft_labels import soft_labels
from lightning_modules.settings import DecodeSettings, OptimSettings
from retort_core.errors import UserError
from tests.lightning_modules.hdld_reference import adalabel_rule, reference_terms
from tests.lightning_modules.stopping import StopWhen
from tests.marks import for_release
from tests.small_models import data_module, small_model_settings, small_setup, train

OPTIM = OptimSettings(lr=1e-2, warmup_steps=5, label_smoothing=0.0)
ABLATIONS = {
    "transformer": HdldOptions(inter=False, intra=False, cross=False),
    "+inter": HdldOptions(intra=False, cross=False),
    "+intra": HdldOptions(inter=False, cross=False),
    "+inter+intra": HdldOptions(cross=False),
    "hdld": HdldOptions(),
}
ROWS = np.array([0, 1, 5, -1, -4])


def setup(options=ABLATIONS["hdld"], model=None, **data_settings):
    data_settings = {"tasks": ["en-en", "zh-de"], "turns": "hdld", "labels": False} | data_settings
    backbone, data = small_setup(model, **data_settings)
    module = Hdld(backbone, OPTIM, options)
    data.default_spec = module.batch_spec()
    return module, data


def batch_of(data, rows=ROWS):
    return (
        data.encoded("train")
        .viewed(data.default_spec.views)
        .training_batch(rows, np.zeros((len(rows), 3), bool))
    )


def gradients(module, loss):
    names, parameters = zip(*module.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True))


def moved(found):
    return {name for name, gradient in found.items() if gradient is not None and gradient.any()}


def assert_equal_to_reference(module, options, data):
    examples, cuts = data.examples["train"], []
    for row in ROWS:
        task, dialogue = examples.task_of(row), examples.dialogues[examples.dialogue[row]]
        cuts.append((examples.past(row), dialogue.utterances[task.response][examples.turn[row] :], *task))
    ours, theirs = module.loss_terms(batch_of(data)), reference_terms(module, options, data.tokenizer, cuts)
    torch.testing.assert_close(ours, theirs)
    found = [gradients(module, sum(terms.values())) for terms in (ours, theirs)]
    torch.testing.assert_close(*found, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("name", ["hdld", *for_release("transformer", "+inter", "+intra", "+inter+intra")])
def test_loss_and_gradients_equal_the_reference(name):
    module, data = setup(ABLATIONS[name], batch_size=8, batch_tokens=None)
    # A few steps part the copies from their originals, and lift eps from zero.
    train(module, data, steps=15)
    assert_equal_to_reference(module, ABLATIONS[name], data)
    if ABLATIONS[name].intra:
        assert module._figures["forward/epsilon"] > 0.05


@pytest.mark.parametrize("family", ["mbart-50", *for_release("bart")])
def test_a_pretrained_backbone_equals_the_reference(family_settings, family):
    module, data = setup(model=family_settings(family), tasks=["en-en", "it-de"])
    for copied in (module.dual_views["of_forward"].decoder, module.backward_backbone.decoder):
        torch.testing.assert_close(copied.state_dict(), module.backbone.decoder.state_dict())
    assert_equal_to_reference(module, ABLATIONS["hdld"], data)


@pytest.mark.parametrize(
    ("family", "is_wide"),
    [("scratch", False), ("scratch", True), pytest.param("t5", False, marks=pytest.mark.release)],
)
def test_feed_forward_blocks_skip_the_positions_that_nothing_reads(
    family_settings, monkeypatch, family, is_wide
):
    if is_wide:
        monkeypatch.setattr("lightning_modules.backbones.encoder_decoder._LEAST_WIDTH_TO_SKIP_PADDING", 1)
    module, data = setup(model=family_settings(family))
    backbone, batch, positions = module.backbone, batch_of(data), []
    for name, layer in backbone.encoder.named_modules():
        if name.endswith(backbone.family.feed_forward_output):
            layer.register_forward_hook(lambda _, inputs, __: positions.append(inputs[0][..., 0].numel()))
    found = module.dialogue_states(batch)
    assert positions == [
        batch.dialogue.source.count,
        batch.forward.target.count + batch.backward.target.count,
    ]
    source = batch.dialogue.source
    expected = backbone.encoder(source.ids, attention_mask=source.mask).last_hidden_state
    torch.testing.assert_close(found["forward"], expected[batch.dialogue.response])
    torch.testing.assert_close(found["backward"], expected[batch.dialogue.last_of_past])


@torch.no_grad()
def test_decoding_gives_the_knn_keys_of_teacher_forcing():
    module, data = setup()
    backbone, direction = module.eval().backbone, batch_of(data).forward
    _, keys = backbone.start(direction, "feed_forward").read(direction.prefix)
    expected = direction.target.spread(backbone.token_states(direction, "feed_forward").keys)[:, 0]
    torch.testing.assert_close(keys, expected)


@pytest.mark.parametrize("family", ["scratch", *for_release("mt5")])
@torch.no_grad()
def test_no_state_sees_the_token_that_it_predicts(family_settings, family):
    module, data = setup(model=family_settings(family))
    backbone, direction = module.backbone, batch_of(data).forward
    teacher, memory = AdaLabel(backbone, OPTIM).teacher, backbone.encode(direction.source)

    def states(target):
        changed = replace(direction, target=target)
        return {
            "main": backbone.teacher_forced(changed, memory),
            "dual": module.dual_views["of_forward"](backbone, changed, memory),
            "teacher": teacher(backbone, changed, memory),
        }

    before, real = states(direction.target), direction.target.mask
    positions = torch.arange(real.shape[1])
    for j in positions:
        after = states(Padded(torch.where((positions == j) & real, 77, direction.target.ids), real))
        sees_j = {"main": positions > j, "dual": positions < j, "teacher": positions != j}
        for name, expected in sees_j.items():
            differs = (before[name] - after[name]).abs().amax(dim=2) > 1e-6
            assert torch.equal(differs & real, expected & real & real[:, j, None]), (name, j)


@pytest.mark.parametrize(("name", "other"), [("forward", "backward"), ("backward", "forward")])
def test_stage_two_sends_gradient_into_the_other_model(name, other):
    module, data = setup()
    batch = batch_of(data)
    queries = module.dialogue_states(batch)
    first = {side: module.stage_one(side, getattr(batch, side), queries[side]) for side in (name, other)}
    loss = module.stage_two(name, getattr(batch, name), first[other].states, first[name].labels)
    reached = moved(gradients(module, loss))
    owner = "backbone" if other == "forward" else "backward_backbone"
    assert {f"{owner}.model.model.{stack}.layers.0.fc1.weight" for stack in ("encoder", "decoder")} <= reached
    assert not any(part.startswith(("distillation", "dual_views")) for part in reached)


def test_padding_changes_no_loss():
    module, data = setup()
    together = batch_of(data)
    assert not together.forward.target.mask.all() and not together.backward.source.mask.all()
    alone = []
    for row in ROWS:
        batch = batch_of(data, np.array([row]))
        batch.forward.token_weight = together.forward.token_weight
        batch.backward.token_weight = together.backward.token_weight
        alone.append(module.loss_terms(batch))
    summed = {name: sum(terms[name] for terms in alone) for name in alone[0]}
    torch.testing.assert_close(module.loss_terms(together), summed)


@pytest.mark.parametrize(
    ("name", "parts", "terms"),
    [
        ("transformer", "", "main"),
        ("+inter", "backward_backbone", "main"),
        ("+intra", "of_forward gates", "main dual know distill"),
        ("+inter+intra", "backward_backbone of_forward of_backward gates", "main dual know distill"),
        ("hdld", "backward_backbone of_forward of_backward gates attention", "main dual know distill"),
    ],
)
def test_each_ablation_has_and_trains_only_its_parts(name, parts, terms):
    module, data = setup(ABLATIONS[name])
    found = module.loss_terms(batch_of(data))
    assert {term.split("/")[1] for term in found} == set(terms.split())
    assert all(gradient is not None for gradient in gradients(module, sum(found.values())).values())

    def part_of(parameter):
        top, second = parameter.split(".")[:2]
        return {"dual_views": second, "distillation": second if second == "attention" else "gates"}.get(
            top, top
        )

    assert {part_of(parameter) for parameter, _ in module.named_parameters()} == {"backbone", *parts.split()}


@pytest.mark.parametrize("vocabulary", [5, 40, 900])
def test_soft_labels_are_the_dense_rule_and_sum_to_one_with_gold_on_top(vocabulary):
    torch.manual_seed(0)
    gold, teacher = torch.randint(2, vocabulary, (200,)), 4 * torch.randn(200, vocabulary)
    student = (
        torch.randn(200, vocabulary).scatter_add(1, gold[:, None], 6 * torch.rand(200, 1)).log_softmax(1)
    )
    labels = soft_labels(teacher, student, gold, pad=1)
    dense = torch.zeros(200, vocabulary).scatter_add(1, labels.tokens, labels.probabilities)
    torch.testing.assert_close(dense, adalabel_rule(teacher, student.exp(), gold, pad=1))
    torch.testing.assert_close(dense.sum(dim=1), torch.ones(200))
    assert torch.equal(dense.argmax(dim=1), gold)
    assert labels.epsilon.max() > 0.25 and labels.tokens.shape[1] <= 500


def replies(backbone, data):
    system = ConfiguredGenerator(backbone, data.tokenizer, DecodeSettings(max_tokens=30))
    split = data.encoded("train").viewed(data.default_spec.views)
    return system.reply(split.batch(np.arange(len(split.examples))))


@pytest.fixture(scope="module")
def memorised():
    module, data = setup(model=small_model_settings(layers=1), limit=5, tasks=["en-en"])
    responses = list(map(data.examples["train"].response, range(len(data.examples["train"]))))
    stop = StopWhen(lambda: replies(module.backbone, data) == responses)
    return train(module, data, steps=150, callbacks=[stop]), data


@pytest.mark.release
def test_hdld_memorises_a_handful_of_dialogues(memorised):
    module, data = memorised
    examples = data.examples["train"]
    assert replies(module.backbone, data) == [examples.response(row) for row in range(len(examples))]


@pytest.fixture
def untrained():
    """Large random weights make a reply depend on its context."""
    module, data = setup(model=small_model_settings(layers=1), limit=2, tasks=["en-en"])
    for weight in module.backbone.parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=0.5)
    return module.eval(), data


@pytest.mark.parametrize("model", ["untrained", *for_release("memorised")])
def test_the_future_after_the_response_changes_no_reply(request, model):
    module, data = request.getfixturevalue(model)
    examples, found = data.examples["train"], replies(module.backbone, data)
    assert len(set(found)) > len(found) / 2
    for row, reply in enumerate(found):
        dialogue, turn = examples.dialogues[examples.dialogue[row]], examples.turn[row]
        text = (*dialogue.utterances["en"][: turn + 1], "The moon is cheese.", "So it is.")
        corpus = replace(data.corpus, splits={"train": [replace(dialogue, utterances={"en": text})]})
        changed = data_module(corpus, data.tokenizer, data.settings)
        changed.default_spec = data.default_spec
        assert replies(module.backbone, changed)[turn - 2] == reply


def test_adalabel_pulls_the_model_to_its_teachers_labels():
    backbone, data = small_setup(batch_size=8, batch_tokens=None)
    module = train(AdaLabel(backbone, OPTIM), data, steps=15)
    batch = batch_of(data)
    direction, gold = batch.forward, batch.forward.target.tokens
    logits = backbone.logits(backbone.target_states(direction))
    states = module.teacher(backbone, direction, backbone.encode(direction.source))
    teacher = module.teacher.head(states)[direction.target.mask]
    labels = adalabel_rule(teacher.detach(), logits.detach().softmax(1), gold, backbone.layout.pad)
    cross_entropy = torch.nn.functional.cross_entropy
    expected = {"main": cross_entropy(logits, labels), "teacher": cross_entropy(teacher, gold)}
    torch.testing.assert_close(module.loss_terms(batch), expected)
    assert None not in gradients(module, sum(expected.values())).values()


def test_the_dual_view_decoders_depth_is_a_setting():
    module, data = setup(HdldOptions(dual_layers=1))
    dual = module.dual_views["of_forward"].decoder
    assert (len(dual.layers), len(module.backbone.decoder.layers)) == (1, 2)
    assert dual.embed_tokens.weight is module.backbone.model.lm_head.weight
    assert_equal_to_reference(module, HdldOptions(), data)
    with pytest.raises(UserError, match=r"model\.dual_layers"):
        Hdld.check_settings(starting_shape(small_model_settings()), data.settings, HdldOptions(dual_layers=3))
