"""HRED, NEXUS, RegDG, D2GPO and ProphetChat, against plain versions that take one example at a time."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.distributions import kl_divergence
from torch.nn.functional import cross_entropy
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from datamodules.batch import Padded
from lightning_modules.inference.generator import ConfiguredGenerator
from lightning_modules.methods.d2gpo import D2gpoOptions, prior, word_vectors
from lightning_modules.methods.prophetchat.talks import tokenized_dialogues
from lightning_modules.methods.regdg import with_future
from lightning_modules.saving import passes_decoding_check
from lightning_modules.seq2seq import Seq2Seq
from lightning_modules.settings import DecodeSettings
from retort.experiment import build
from retort_core.errors import UserError
from tests.lightning_modules.stopping import StopWhen
from tests.marks import for_release
from tests.retort.real_runs import SMALL
from tests.small_models import quiet_trainer, train

GREEDY = DecodeSettings(max_tokens=6)


def built(name, *settings):
    """The method, its data, and a batch of two dialogues' examples with every view."""
    method, data = build(*SMALL, f"model={name}", "model.dropout=0", "data.limit=4", *settings)
    split = data.encoded("train").viewed(method.views)
    return method, data, split.training_batch(np.arange(8), np.zeros((8, 3), bool))


def turns_of(text, row):
    """The ids of the row's labels and tags, and then of each utterance."""
    ids, turns = (own[row][text.mask[row]] for own in (text.ids, text.turns))
    return [ids[turns == turn] for turn in range(-1, int(turns.max()) + 1)]


def with_other_future(batch):
    future = batch.future.with_ids(torch.where(batch.future.turns >= 0, 300, batch.future.ids))
    return replace(batch, future=future)


def assert_same_terms(method, terms, expected):
    torch.testing.assert_close(terms, expected, rtol=1e-4, atol=1e-5)
    weights = [own for own in method.parameters() if own.requires_grad]
    ours, theirs = (
        torch.autograd.grad(sum(own.values()), weights, allow_unused=True) for own in (terms, expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def per_token(batch, values):
    return sum(values) / batch.forward.target.count


def plain_vectors(backbone, turns):
    return [backbone.utterance_reader(backbone.embedding(ids))[0][-1] for ids in turns]


def plain_state(backbone, reader, turns):
    return reader(torch.stack(plain_vectors(backbone, turns)))[0][-1]


def plain_nll(backbone, forward, row, context):
    state, last, total = backbone.first_state(context).tanh()[None], forward.prefix[row, 0], 0
    for token in forward.target.ids[row][forward.target.mask[row]]:
        embedded = backbone.embedding(last)
        _, state = backbone.decoder(torch.cat([embedded, context])[None], state)
        total += cross_entropy(
            backbone.head(backbone.output(torch.cat([state[0], embedded, context]))), token
        )
        last = token
    return total


def test_hreds_loss_is_that_of_each_example_alone_and_unpadded():
    method, _, batch = built("hred")
    backbone, forward = method.backbone, batch.forward
    contexts = [
        plain_state(backbone, backbone.context_reader, turns_of(forward.source, row)) for row in range(8)
    ]
    expected = per_token(batch, (plain_nll(backbone, forward, row, own) for row, own in enumerate(contexts)))
    assert_same_terms(method, method.loss_terms(batch), {"main": expected})
    assert passes_decoding_check(backbone, batch)


def test_an_utterance_changes_only_its_own_vector_and_later_context_states():
    method, _, batch = built("hred")
    backbone, source = method.backbone, batch.forward.source[3:4]
    assert source.turns.max() == 3
    changed = source.with_ids(torch.where(source.turns == 1, 300, source.ids))
    before, after = (backbone.utterances(own).vectors for own in (source, changed))
    assert (before - after).abs().amax(dim=2).gt(1e-6).tolist() == [[False, False, True, False, False]]
    before, after = (backbone.context_reader(own)[0] for own in (before, after))
    assert (before - after).abs().amax(dim=2).gt(1e-6).tolist() == [[False, False, True, True, True]]


def test_hred_has_its_authors_sizes_at_the_papers_width():
    backbone = built("hred", "model.width=512", "model.layers=1")[0].backbone
    readers = (backbone.utterance_reader, backbone.context_reader, backbone.decoder)
    assert [backbone.embedding.embedding_dim, *(own.hidden_size for own in readers)] == [256, 512, 1000, 512]


def test_the_grus_compute_in_the_precision_that_autocast_asks_for():
    method, _, batch = built("nexus")
    calls = []

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.gru:
                given = {own.dtype for own in tree_leaves(args) if torch.is_tensor(own)} - {torch.int64}
                calls.append((*given, torch.is_autocast_enabled("cpu")))
            return func(*args, **(kwargs or {}))

    exact = method.loss_terms(batch)["main"]
    with torch.autocast("cpu", torch.bfloat16), Watch():
        terms = method.loss_terms(batch)
    # Left to autocast, cuDNN's GRU would take float16.
    assert calls == [(torch.bfloat16, False)] * 5
    sum(terms.values()).backward()
    assert all(own.grad.dtype == torch.float32 and own.grad.any() for own in method.parameters())
    assert terms["main"].item() == pytest.approx(exact.item(), rel=0.01)


@pytest.mark.parametrize(("weight", "share", "reaches"), [(0.1, 0.5, False), (1, 0, True)])
def test_nexus_has_the_loss_of_its_equation(weight, share, reaches):
    settings = [f"state_weight={weight}", f"kl_weight={weight**2}", f"prior_share={share}"]
    settings.append(f"code_trains_encoders={reaches}")
    method, _, batch = built("nexus", "model.code_size=16", *(f"model.{own}" for own in settings))
    backbone, forward = method.backbone, batch.forward
    terms, (noises, from_prior) = {"main": [], "past": [], "future": [], "kl": []}, method.draws(batch)
    assert set(from_prior.flatten().tolist()) == {False, share > 0}
    for row, noise in enumerate(noises):
        context = plain_state(backbone, backbone.context_reader, turns_of(forward.source, row))[None]
        tags, *later = turns_of(batch.future, row)
        said = torch.stack(plain_vectors(backbone, [tags, *reversed(later)]))
        past, said = (own if reaches else own.detach() for own in (context, said))
        future = method.future_reader(said)[0][-1:]
        prior, posterior = backbone.prior.given(past), method.posterior.given(past, future)
        code = posterior.mean + posterior.stddev * noise
        given = prior.mean + prior.stddev * noise if from_prior[row] else code
        terms["main"].append(plain_nll(backbone, forward, row, torch.cat([context[0], given[0]])))
        terms["past"].append(-0.5 * weight * method.past_head.given(code).log_prob(past.detach()).sum())
        terms["future"].append(-weight * method.future_head.given(code).log_prob(future.detach()).sum())
        terms["kl"].append(weight**2 * kl_divergence(posterior, prior).sum())
    assert_same_terms(
        method, method.loss_terms(batch), {name: per_token(batch, own) for name, own in terms.items()}
    )


def test_only_the_response_trains_nexuss_encoders():
    method, _, batch = built("nexus")
    terms, backbone = method.loss_terms(batch), method.backbone
    (terms["past"] + terms["future"] + terms["kl"]).backward()
    encoders = (backbone.embedding, backbone.utterance_reader, backbone.context_reader)
    assert all(own.grad is None for part in encoders for own in part.parameters())
    assert backbone.prior.weight.grad.any()


@pytest.mark.parametrize("name", ["nexus", "prophetchat"])
def test_a_steps_draws_do_not_depend_on_its_passes(name):
    method, data, _ = built(name, *["model.imagined_tokens=4"] * (name == "prophetchat"))
    method.begin_phase(method.configure_phases()[-1].name)
    for weight in method.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    losses = {}
    for tokens in (10_000, 100):
        data.settings.device_tokens = tokens
        batches = next(iter(data.train_dataloader())).batches
        torch.manual_seed(0)
        losses[len(batches)] = sum(sum(method.loss_terms(own).values()).item() for own in batches)
    few, many = losses.values()
    assert few == pytest.approx(many, rel=2e-6)


@pytest.mark.parametrize("name", ["tiny", "nexus", "prophetchat"])
def test_samples_follow_from_the_example_and_the_seed_whatever_the_batches(name):
    method, data, _ = built(name, *PROPHET[1:] * (name == "prophetchat"))

    def candidates(seed, together):
        decode = DecodeSettings(temperature=1.0, max_tokens=4, seed=seed)
        system = ConfiguredGenerator(method.configure_generator(), data.tokenizer, decode)
        data.evaluation_settings, found = replace(data.evaluation_settings, decoded_together=together), {}
        for batch in data.contexts("test", np.arange(6)):
            texts = ([tuple(one.ids) for one in own] for own in system.hypotheses(batch, 2))
            found.update(zip(batch.rows.tolist(), texts, strict=True))
        return found

    found = candidates(0, 6)
    assert found == candidates(0, 2) != candidates(1, 6)
    texts = [text for own in found.values() for text in own]
    assert len(set(texts)) > 6, "neither the examples nor their candidates should share their draws"


@torch.no_grad()
def test_nexus_looks_up_the_keys_that_its_datastore_holds_whatever_its_code():
    method, _, batch = built("nexus")
    backbone, forward, queries = method.eval().backbone, batch.forward, []

    def following_the_targets(logits, keys):
        queries.append(keys)
        return torch.zeros_like(logits).scatter(1, forward.target.ids[:, len(queries) - 1, None], 1)

    backbone.search(forward, replace(GREEDY, max_tokens=2), 1, following_the_targets)
    stored = forward.target.spread(backbone.token_states(forward, "final").keys)
    torch.testing.assert_close(torch.stack(queries, dim=1), stored[:, :2])


def test_nexus_raises_the_weight_of_its_kl_over_the_first_quarter():
    method, data, _ = built("nexus", "data.limit=24")
    seen = []
    method.posterior.register_forward_hook(lambda *_: seen.append((method.global_step, method.beta)))
    quiet_trainer(max_steps=8, limit_val_batches=0).fit(method, data)
    assert list(dict(seen).values())[:4] == [0, 0.5, 1, 1]


def test_nexus_draws_a_code_for_each_example_whatever_its_batch_and_future():
    method, data, batch = built("nexus")

    def first(batch, seed):
        return method.eval().backbone.candidates(batch, replace(GREEDY, seed=seed), 1)[-1][0]

    alone = first(data.encoded("train").batch(np.array([7])), 0)
    assert first(batch, 0) == first(with_other_future(batch), 0)
    assert first(batch, 0).log_probability == pytest.approx(alone.log_probability, abs=1e-4)
    assert first(batch, 1).log_probability != pytest.approx(alone.log_probability, abs=1e-3)


def plain_pass(backbone, source, forward, row):
    """The logits and each layer's states, by transformers' own call."""
    target = forward.target.ids[row][forward.target.mask[row]]
    layers, decoder_ids = [], torch.cat([forward.prefix[row], target[:-1]])
    hooks = [
        own.register_forward_hook(lambda _, __, out: layers.append(out[0])) for own in backbone.decoder.layers
    ]
    logits = backbone.model(input_ids=source[None], decoder_input_ids=decoder_ids[None]).logits[0]
    for hook in hooks:
        hook.remove()
    return logits, torch.stack(layers), target


def test_regdg_has_the_losses_of_its_equations():
    method, _, batch = built("regdg", "model.least_difference=0.3")
    for weight in method.teacher.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    pasts, futures = (list(map(torch.tensor, own.rows())) for own in (batch.forward.source, batch.future))

    def taught(row):
        return plain_pass(method.teacher, torch.cat([pasts[row], futures[row]]), batch.forward, row)

    method.begin_phase("teacher")
    losses = [cross_entropy(logits, target, reduction="sum") for logits, _, target in map(taught, range(8))]
    assert_same_terms(method, method.loss_terms(batch), {"main": per_token(batch, losses)})

    method.begin_phase("student")
    terms, counted = {"main": [], "predictions": [], "states": []}, set()
    for row in range(8):
        logits, states, target = plain_pass(method.backbone, pasts[row], batch.forward, row)
        their_logits, their_states, _ = taught(row)
        differences = (states - their_states).square().mean(dim=2)
        counted |= set((differences >= 0.3).flatten().tolist())
        terms["main"].append(cross_entropy(logits, target, reduction="sum"))
        terms["predictions"].append(2 * cross_entropy(logits, their_logits.softmax(dim=1), reduction="sum"))
        terms["states"].append(2 * differences[differences >= 0.3].sum())
    assert counted == {True, False}
    assert_same_terms(
        method, method.loss_terms(batch), {name: per_token(batch, own) for name, own in terms.items()}
    )


def test_regdg_without_imitation_is_the_transformer_and_only_its_teacher_reads_the_future():
    method, _, batch = built("regdg", "model.imitation_weight=0")
    method.begin_phase("student")
    ours = {"main": sum(method.loss_terms(batch).values())}
    assert_same_terms(method, ours, Seq2Seq(method.backbone, method.optim).loss_terms(batch))
    other = with_other_future(batch)
    assert method.loss_terms(other)["main"] == method.loss_terms(batch)["main"]
    assert not torch.allclose(*(method.teacher.target_states(with_future(own)) for own in (batch, other)))


def test_regdgs_second_phase_changes_no_weight_of_the_teacher():
    method, data, _ = built("regdg", "model.dropout=0.1")
    before = copy.deepcopy(method.state_dict())
    method.begin_phase("student")
    quiet_trainer(max_steps=3, limit_val_batches=0).fit(method, data)
    moved = {
        name.partition(".")[0] for name, own in method.state_dict().items() if not own.equal(before[name])
    }
    assert moved == {"backbone"} and not method.teacher.training


def test_d2gpos_prior_is_nearly_uniform():
    first, _ = prior(D2gpoOptions(), 16_000)
    assert (16_000 * first[:4]).tolist() == pytest.approx([1.221, 1.129, 1.027, 1.002], abs=1e-3)


@pytest.mark.parametrize(("alpha", "ranks"), [(0.1, None), (0.1, 200), (0, None)])
def test_d2gpos_sparse_loss_is_the_dense_one(alpha, ranks):
    method, _, batch = built("d2gpo", f"model.alpha={alpha}", f"model.prior_ranks={ranks}")
    gold = batch.forward.target.tokens
    logits = method.backbone.logits(method.backbone.target_states(batch.forward))
    rank = torch.full_like(logits, 1e3)
    rank.scatter_(
        1, method.nearest[gold].long(), torch.arange(method.nearest.shape[1]).to(rank).expand(len(gold), -1)
    )
    assert (rank.argmin(dim=1) == gold).all()
    closeness = (-rank.square() / 2).exp() / math.sqrt(2 * math.pi)
    q = (closeness / 2).masked_fill(rank >= (ranks or math.inf), -math.inf).softmax(dim=1)
    expected = {
        "main": (1 - alpha) * cross_entropy(logits, gold, label_smoothing=0.1),
        "prior": alpha * 4 * torch.nn.functional.kl_div(logits.log_softmax(dim=1), q, reduction="batchmean"),
    }
    terms = method.loss_terms(batch)
    assert_same_terms(method, terms, expected)


def test_words_that_keep_the_same_company_get_like_vectors():
    random = np.random.default_rng(0)
    topics = [random.integers(10 * topic, 10 * topic + 10, 40) for topic in random.integers(3, size=100)]
    vectors = word_vectors(np.concatenate(topics), 30)
    nearest = (vectors @ vectors.T).topk(5).indices
    assert (nearest // 10 == torch.arange(30)[:, None] // 10).all()


PROPHET = ("prophetchat", "model.imagined_tokens=4", "model.samples=3", "model.kept=2")


def test_prophetchats_parts_have_their_plain_losses():
    method, _, batch = built(*PROPHET, "data.labels=false")
    method.begin_phase("parts")
    prophet, forward, terms = method.prophet, batch.forward, {"main": [], "backward": [], "selector": []}

    def pooled(turns):
        tag, *said = turns
        states = prophet.selector.encoder(input_ids=torch.cat([*said, tag])[None]).last_hidden_state[0]
        return torch.cat([states.mean(dim=0), states[-1 - len(said[-1]) : -1].mean(dim=0)])

    for row, talk in enumerate(tokenized_dialogues(forward.source, forward.prefix)):
        past, (tag, *later) = turns_of(forward.source, row), turns_of(batch.future, row)
        sources = {"main": (prophet.from_past, past[1:]), "backward": (prophet.from_future, later[:1])}
        for name, (backbone, said) in sources.items():
            logits, _, target = plain_pass(backbone, torch.cat([*said, tag]), forward, row)
            terms[name].append(cross_entropy(logits, target, reduction="sum"))
        context = prophet.selector.context(pooled(past))
        true, other = (
            (prophet.selector.utterance(pooled([tag, own])) @ context / 4).sigmoid()
            for own in (target, torch.tensor(method.other_utterance(talk, row)))
        )
        terms["selector"].append(-true.log() - (1 - other).log())
    assert_same_terms(
        method, method.loss_terms(batch), {name: per_token(batch, own) for name, own in terms.items()}
    )


def test_prophetchats_gate_learns_the_mixture_on_imagined_futures():
    method, _, batch = built(*PROPHET)
    method.begin_phase("gate")
    prophet, forward = method.prophet, batch.forward
    futures = [
        own[0].utterances[0] + own[0].tail
        for own in prophet.imagine(
            tokenized_dialogues(forward.source, forward.prefix), method.example_seeds(batch)
        )
    ]
    backward = replace(forward, source=Padded.of(list(map(np.array, futures)), prophet.layout.pad))
    states = prophet.from_past.target_states(forward), prophet.from_future.target_states(backward)
    gate = prophet.gate(torch.cat(states, dim=1)).sigmoid()
    mixed = gate * prophet.from_past.logits(states[0]).softmax(1) + (1 - gate) * prophet.from_future.logits(
        states[1]
    ).softmax(1)
    terms = method.loss_terms(with_other_future(batch))
    assert_same_terms(method, terms, {"gate": -mixed.gather(1, forward.target.tokens[:, None]).log().mean()})


def test_prophetchats_gate_reaches_its_own_rate_under_the_papers_long_warm_up():
    papers = ["optim.lr=8e-5", "optim.warmup_steps=4000"]
    method, data, _ = built(*PROPHET, *papers, "model.gate_steps=1", "model.gate_lr=0.01")
    moved = {}
    for phase in method.configure_phases():
        bias = [own for own in phase.trains[0].parameters() if own.ndim == 1][-1]
        before = bias.detach().clone()
        method.begin_phase(phase.name)
        quiet_trainer(max_steps=1, limit_val_batches=0).fit(method, data)
        moved[phase.name] = (bias - before).abs().max().item()
    # Adam's first step moves a weight by the rate.
    assert moved["parts"] < 1e-7
    assert moved["gate"] == pytest.approx(0.01, rel=1e-3)


def test_prophetchat_with_its_gate_at_one_is_the_forward_model_and_never_reads_the_true_future():
    method, _, batch = built(*PROPHET)
    prophet = method.eval().prophet
    for weight in prophet.parameters():
        weight.data += 0.1 * torch.randn_like(weight)

    def replies(generator, batch):
        torch.manual_seed(0)
        return [own[0].ids for own in generator.candidates(batch, GREEDY, 1)]

    assert (
        replies(prophet, with_other_future(batch))
        == replies(prophet, batch)
        != replies(prophet.from_past, batch)
    )
    prophet.gate.bias.data.fill_(math.inf)
    assert replies(prophet, batch) == replies(prophet.from_past, batch)


@pytest.mark.parametrize(
    "choice",
    [
        "hred",
        *for_release(
            "nexus",
            "regdg",
            "d2gpo",
            "prophetchat model.imagined_tokens=8 model.gate_steps=5 model.gate_lr=1e-2",
            "transformer model.scratch_tokens=words model.scratch_shape=fairseq",
        ),
    ],
)
def test_each_memorises_a_handful_of_dialogues(choice):
    size = ["model.width=64", "model.layers=1", "data.limit=3", "data.batch_size=32", "decode.max_tokens=40"]
    method, data, _ = built(*choice.split(), *size, "optim.lr=1e-2", "optim.warmup_steps=10")
    batch = data.encoded("train").batch(np.arange(len(data.examples["train"])))

    def has_memorised():
        replies = method.responder().reply(batch)
        return np.mean(np.array(replies) == data.tokenizer.decode(batch.forward.target.rows())) >= 0.9

    *earlier, last = method.configure_phases()
    for phase in earlier:
        method.begin_phase(phase.name)
        quiet_trainer(max_steps=50, limit_val_batches=0).fit(method, data)
    method.begin_phase(last.name)
    train(method, data, steps=last.max_steps or 120, callbacks=[StopWhen(has_memorised)])
    assert has_memorised()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model=hred model.pretrained={gpt2}", "builds its own network"),
        ("model=regdg model.pretrained={gpt2}", "needs an encoder"),
        ("model=prophetchat data.tasks=zh-en", "cross-lingual"),
        ("model=prophetchat model.samples=2 model.kept=3", "model.kept"),
        ("model=regdg data.source_tokens=900", "data.future_tokens"),
    ],
)
def test_what_a_model_cannot_do_is_refused_before_any_data_is_read(causal_folders, settings, message):
    with pytest.raises(UserError, match=message):
        build("data=custom", "data.root=/absent", *settings.format(**causal_folders).split())


def test_the_fairseq_shape_has_fixed_positions_post_norm_and_whole_words():
    method, data, batch = built("hdld", "model.scratch_tokens=words", "model.scratch_shape=fairseq")
    backbone, source = method.backbone, batch.forward.source
    assert not backbone.encoder.embed_positions.weight.requires_grad and not hasattr(
        backbone.encoder, "layer_norm"
    )
    torch.testing.assert_close(backbone.encode(source, backbone.embed(source.ids)), backbone.encode(source))
    (ids,) = data.tokenizer.encode(["WITH Xyzzy, 你好</s>"])
    assert list(map(data.tokenizer.piece, ids[:5])) == ["with", "<unk>", ",", "<unk>", "<unk>"]
    assert data.tokenizer.layout.eos not in ids
    assert all(own.isfinite() for own in method.loss_terms(batch).values())
