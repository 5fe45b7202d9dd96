"""A scorer's last MLP runs only on the tokens that are read, which changes no result."""

import pytest
import torch

from rlhf.models.last_mlp import find_last_mlp
from tests.support import tiny
from tests.support.policies import ROWS, wrap


def states_and_gradients(body, at):
    states = body.hidden(ROWS, at)
    weights = torch.arange(states.numel()).sin().view(states.shape)
    return states, *torch.autograd.grad(states, list(body.module.parameters()), weights)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma2", "mixtral"])
def test_states_and_gradients_stay_the_same(family, checkpointing):
    body = wrap(tiny.make_model(family), gradient_checkpointing=checkpointing).body
    places = (ROWS.ends, ROWS.predictors)  # rows that start alike share some predictors
    expected = [states_and_gradients(body, at) for at in places]
    with torch.no_grad():
        body.skip_unread_tokens()
    found = [states_and_gradients(body, at) for at in places]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_it_gets_one_token_of_each_row():
    body, tokens = wrap(tiny.make_model()).body, []
    body.skip_unread_tokens()
    layer = find_last_mlp(body.module).down_proj
    layer.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
    body.hidden(ROWS, ROWS.ends)
    assert tokens == [len(ROWS)]


class _Shifts(torch.nn.Module):
    def forward(self, x):
        return x.roll(1, 1)


def test_an_mlp_that_mixes_tokens_gets_them_all():
    body = wrap(tiny.make_model()).body
    body.module.layers[-1].mlp = _Shifts()
    expected = body.hidden(ROWS, ROWS.ends)
    body.skip_unread_tokens()
    assert torch.equal(body.hidden(ROWS, ROWS.ends), expected)
