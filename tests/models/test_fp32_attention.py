import copy

import pytest
import torch

from rlhf.errors import RLHFError
from rlhf.models.classes import blocks
from tests.support import tiny
from tests.support.families import tiny_model
from tests.support.policies import ROWS, stock_logprobs, wrap

BF16 = torch.bfloat16


def first_attention(model):
    """The first block's attention, and its output projection."""
    attention = next(x for x in blocks(model)[0].children() if "Attention" in type(x).__name__)
    names = ("o_proj", "c_proj", "out_proj", "dense")
    return attention, next(getattr(attention, x) for x in names if hasattr(attention, x))


def rounded(model):
    for parameter in model.parameters():
        parameter.data = parameter.data.to(BF16).float()
    return model


def error_of(policy, model):
    expected = stock_logprobs(model, ROWS).gather(1, ROWS.targets[:, None]).flatten()
    return (policy.logprobs(ROWS)[ROWS.mask] - expected).abs().mean().item()


@pytest.mark.parametrize("family", [*tiny.ARCHITECTURES, "phi"])
@torch.no_grad()
def test_nothing_is_rounded_between_attentions_input_and_its_output_projection(family):
    """Phi has torch's LayerNorm on its queries and keys."""
    model = rounded(tiny.make_model(family, **({"qk_layernorm": True} if family == "phi" else {})))
    policy = wrap(model, dtype=BF16, fp32_attention=True)
    row, inputs, attended = ROWS[[0]], [], []

    def give_both_the_same_input(_, args, kwargs):
        inputs.append(args[0] if args else kwargs["hidden_states"])
        same = inputs[0].to(inputs[-1].dtype)
        return ((same, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": same})

    reference = wrap(model)
    for each in (policy, reference):
        attention, projection = first_attention(each.module)
        attention.register_forward_pre_hook(give_both_the_same_input, with_kwargs=True)
        projection.register_forward_pre_hook(lambda _, args: attended.append(args[0]))
        each.logprobs(row)
    assert inputs[0].dtype == BF16
    torch.testing.assert_close(*attended, atol=2e-5, rtol=0)
    assert policy.body.is_packed == reference.body.is_packed
    assert (
        policy.body.installed.cache_bytes_per_token
        == reference.body.installed.cache_bytes_per_token
    )


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("fp32_residual", [True, False])
def test_auto_removes_the_error_of_large_keys(fp32_residual, fast_paths):
    model = rounded(tiny.with_large_keys())
    options = {"dtype": BF16, "fp32_residual": fp32_residual, "fast_paths": fast_paths}
    policy = wrap(model, **options)
    assert (
        error_of(policy, model)
        < 0.02
        < 0.1
        < error_of(wrap(model, fp32_attention=False, **options), model)
    )
    policy.logprobs(ROWS)[ROWS.mask].sum().backward()
    stock_logprobs(model, ROWS).gather(1, ROWS.targets[:, None]).sum().backward()
    found, expected = (
        torch.cat([p.grad.flatten().float() for p in x.parameters()])
        for x in (policy.module, model)
    )
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "mamba", "phi"])
def test_auto_leaves_other_models_as_they_were(family):
    model = tiny.make_model("phi", qk_layernorm=True) if family == "phi" else tiny_model(family)
    measured = wrap(model, dtype=BF16)
    untouched = wrap(copy.deepcopy(model), dtype=BF16, fp32_attention=False)
    assert torch.equal(measured.logprobs(ROWS), untouched.logprobs(ROWS))
    for norms in zip(measured.module.modules(), untouched.module.modules(), strict=True):
        if isinstance(norms[0], torch.nn.LayerNorm):
            assert type(norms[0].forward) is type(norms[1].forward)


def test_a_model_that_cannot_have_it_refuses_it():
    with pytest.raises(RLHFError, match=r"^numerics.fp32_attention=true: this mamba model does"):
        wrap(tiny_model("mamba"), dtype=BF16, fp32_attention=True)
