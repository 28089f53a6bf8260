"""The gradient of a wide model's tied embedding table on a CPU, against that of plain `transformers`."""

import copy

import numpy as np
import pytest
import torch

from tests.small_models import small_setup


@pytest.fixture
def backbone_and_direction(monkeypatch):
    monkeypatch.setattr("lightning_modules.backbones.encoder_decoder._LEAST_WIDTH_TO_SKIP_PADDING", 1)
    backbone, data = small_setup(limit=2)
    return backbone, data.encoded("train").batch(np.arange(4)).forward


def loss_of(backbone, direction):
    return backbone.logits(backbone.target_states(direction)).logsumexp(dim=1).mean()


def stock_loss_of(model, direction):
    inputs = torch.cat([direction.prefix, direction.target.ids[:, :-1]], dim=1)
    logits = model(direction.source.ids, direction.source.mask, decoder_input_ids=inputs).logits
    return logits[direction.target.mask].logsumexp(dim=1).mean()


def test_the_tables_gradient_is_the_tensor_that_the_output_layer_allocated(backbone_and_direction):
    backbone, direction = backbone_and_direction
    stock, addresses = copy.deepcopy(backbone.model), []
    logits = backbone.logits(backbone.target_states(direction))
    transpose = logits.grad_fn.next_functions[-1][0]  # the backward node of `weight.T` in the output layer
    transpose.register_hook(lambda gradients, _: addresses.append(gradients[0].data_ptr()))
    logits.logsumexp(dim=1).mean().backward()
    stock_loss_of(stock, direction).backward()
    torch.testing.assert_close(backbone.token_embeddings().grad, stock.lm_head.weight.grad)
    assert addresses == [backbone.token_embeddings().grad.data_ptr()]


@pytest.mark.parametrize("position", range(3))
def test_other_uses_of_the_table_and_its_hooks_get_the_whole_gradient(backbone_and_direction, position):
    """A penalty on the table is computed before, between or after two losses, in each of two passes."""
    backbone, direction = backbone_and_direction
    stock = copy.deepcopy(backbone.model)
    for model, loss in (
        (backbone.model, lambda: loss_of(backbone, direction)),
        (stock, lambda: stock_loss_of(stock, direction)),
    ):
        table, terms = model.lm_head.weight, [loss, loss]
        table.register_hook(lambda gradient: -gradient)
        terms.insert(position, lambda table=table: table.square().sum())
        for _ in range(2):
            sum(term() for term in terms).backward()
    torch.testing.assert_close(backbone.token_embeddings().grad, stock.lm_head.weight.grad)


def test_a_gradient_from_between_the_output_layer_and_the_lookups_is_kept(backbone_and_direction):
    backbone, direction = backbone_and_direction
    table, states = backbone.token_embeddings(), backbone.target_states(direction)
    loss = table.square().sum() + backbone.logits(states).logsumexp(dim=1).mean()
    expected = stock_loss_of(backbone.model, direction) + table.square().sum()
    torch.testing.assert_close(*(torch.autograd.grad(value, table) for value in (loss, expected)))


def test_a_later_backward_pass_leaves_a_returned_gradient_alone(backbone_and_direction):
    backbone, direction = backbone_and_direction
    table = backbone.token_embeddings()
    (returned,) = torch.autograd.grad(loss_of(backbone, direction), table)
    before = returned.clone()
    backbone.encode(direction.source)[..., 0].sum().backward()
    assert torch.equal(returned, before) and table.grad.any()
