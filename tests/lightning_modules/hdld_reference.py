"""HDLD's loss written out equation by equation: padded, dense, and built from the text itself.

It borrows the module's weights, and none of its code or batches.
"""

import torch
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.utils.rnn import pad_sequence


def adalabel_rule(teacher_logits, probabilities, gold, pad):
    """Vocabulary-wide labels, (..., vocabulary)."""
    is_gold = one_hot(gold, teacher_logits.shape[-1]).bool()
    scores = (teacher_logits / 1.5).masked_fill(is_gold, -torch.inf)
    scores[..., pad] = -torch.inf
    ranked = scores.topk(min(500, scores.shape[-1])).values
    v = scores.masked_fill((scores == ranked[..., :1]) | (scores < ranked[..., -1:]), -torch.inf).softmax(
        dim=-1
    )
    p_max, p_gold = probabilities.amax(dim=-1), (probabilities * is_gold).sum(dim=-1)
    eps = (p_gold / p_max) ** 2 * torch.minimum(1 - p_max, 1 / (1 + v.amax(dim=-1)) - 0.2)
    return (1 - eps[..., None]) * is_gold + eps[..., None] * v


def padded(rows, pad):
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=pad)
    return ids, torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]


class Side:
    """One direction's model and sequences. Each context is a list of utterances, nearest last."""

    def __init__(self, model, dual_decoder, layout, contexts, targets, languages):
        self.model, self.dual_decoder, self.pad = model, dual_decoder, layout.pad
        self.targets, self.prefixes = targets, [layout.decoder_prefixes[name] for name in languages]
        bodies = [layout.source_start + sum(context, []) for context in contexts]  # noqa: RUF017
        self.nearest = [
            slice(len(body) - len(c[-1]), len(body)) for body, c in zip(bodies, contexts, strict=True)
        ]
        tagged = [[*body, layout.language_tags[name]] for body, name in zip(bodies, languages, strict=True)]
        self.source, self.source_mask = padded(tagged, layout.pad)
        self.gold, self.real = padded(targets, layout.pad)

    def encode(self, replacements=None):
        encoder = self.model.get_encoder()
        embedded = encoder.embed_tokens(self.source).clone()
        for row, span in enumerate(self.nearest if replacements is not None else []):
            embedded[row, span] = replacements[row, : span.stop - span.start]
        return encoder(inputs_embeds=embedded, attention_mask=self.source_mask).last_hidden_state

    def decode(self, decoder, memory, targets):
        ids, mask = padded(
            [p + target[:-1] for p, target in zip(self.prefixes, targets, strict=True)], self.pad
        )
        states = decoder(
            input_ids=ids,
            attention_mask=mask,
            encoder_hidden_states=memory,
            encoder_attention_mask=self.source_mask,
            use_cache=False,
        )
        return states.last_hidden_state[:, len(self.prefixes[0]) - 1 :]

    def main(self, memory):
        return self.decode(self.model.get_decoder(), memory, self.targets)

    def dual(self, memory):
        states = self.decode(self.dual_decoder, memory, [target[::-1] for target in self.targets])
        rows = [states[row, : len(target)].flip(0) for row, target in enumerate(self.targets)]
        return pad_sequence(rows, batch_first=True)

    def logits(self, states):
        return self.model.lm_head(states) + self.model.final_logits_bias

    def nll(self, logits):
        return cross_entropy(logits.transpose(1, 2), self.gold, reduction="none")[self.real].mean()

    def kl(self, labels, logits):
        return (torch.xlogy(labels, labels) - labels * logits.log_softmax(-1)).sum(-1)[self.real].mean()


def attend(attention, queries, features, real):
    """Equation 7, first half."""
    weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
    q, k, v = (
        (x @ weight.T + bias).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((queries, features, features), weights, biases, strict=True)
    )
    scores = (q @ k.transpose(2, 3) / q.shape[-1] ** 0.5).masked_fill(~real[:, None, None], -torch.inf)
    return attention.out_proj((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def reference_terms(module, options, tokenizer, cuts):
    """Loss terms for `cuts`, each (past, future, past's language, future's language)."""
    layout = tokenizer.layout
    pasts, futures = (
        [[[*ids, layout.eos] for ids in tokenizer.encode(cut[n])] for cut in cuts] for n in (0, 1)
    )
    past_languages, future_languages = ([cut[n] for cut in cuts] for n in (2, 3))
    duals = {name.removeprefix("of_"): view.decoder for name, view in module.dual_views.items()}
    responses, forward_model = [future[0] for future in futures], module.backbone.model
    sides = {"forward": Side(forward_model, duals.get("forward"), layout, pasts, responses, future_languages)}
    if options.inter:
        reversed_futures, last = [future[::-1] for future in futures], [past[-1] for past in pasts]
        model = module.backward_backbone.model
        sides["backward"] = Side(model, duals.get("backward"), layout, reversed_futures, last, past_languages)

    queries = {}
    if options.cross:
        wholes = [past + future for past, future in zip(pasts, futures, strict=True)]
        e_d = Side(forward_model, None, layout, wholes, responses, future_languages).encode()
        ends = [span.stop for span in sides["forward"].nearest]
        after = [e_d[row, end : end + len(responses[row])] for row, end in enumerate(ends)]
        before = [e_d[row, span] for row, span in enumerate(sides["forward"].nearest)]
        queries = {"forward": pad_sequence(after, True), "backward": pad_sequence(before, True)}

    terms, states, labels = {}, {}, {}
    for name, side in sides.items():
        memory = side.encode()
        e = states[name] = side.main(memory)
        logits = side.logits(e)
        terms[f"{name}/main"] = side.nll(logits)  # Equation 5
        if options.intra:
            parts, e_dual = module.distillation, side.dual(memory)
            w, w_dual = parts.main_gate.weight, parts.dual_gate.weight
            i = e * torch.sigmoid(e @ w.T) + e_dual * torch.sigmoid(e_dual @ w_dual.T)  # Equation 6
            a = attend(parts.attention, queries[name], i, side.real) if options.cross else i
            k = a @ parts.to_vocabulary.weight.T  # Equation 7
            terms[f"{name}/dual"], terms[f"{name}/know"] = side.nll(side.logits(e_dual)), side.nll(k)  # 9
            labels[name] = adalabel_rule(k.detach(), logits.detach().softmax(-1), side.gold, layout.pad)
            terms[f"{name}/distill"] = side.kl(labels[name], logits)  # Equation 8, stage one
    for name, other in [("forward", "backward"), ("backward", "forward")] if options.inter else []:
        side = sides[name]
        logits = side.logits(side.main(side.encode(states[other])))
        if options.intra:
            terms[f"{name}/distill"] = terms[f"{name}/distill"] + side.kl(labels[name], logits)  # Equation 8
        else:
            terms[f"{name}/main"] = terms[f"{name}/main"] + side.nll(logits)  # Equation 4
    return terms
