import pytest
import torch

import rlhf
from rlhf.kernels.backend import Backend
from rlhf.kernels.formulas import ACTIVATIONS
from rlhf.kernels.sizes import CPU_SIZES
from rlhf.models import head
from rlhf.models.install.changes import Changes
from rlhf.models.install.options import BodyOptions
from rlhf.models.install.recognize import replace_formulas
from rlhf.models.loading.source import find_model
from rlhf.models.packing import PackedLayout
from rlhf.models.scorer import Scorer
from tests.support import tiny
from tests.support.families import tiny_model
from tests.support.policies import ROWS, answered, stock_logprobs, wrap

PLAIN = Backend(torch.device("cpu"))


@pytest.mark.parametrize("fast_paths", [True, False])
@pytest.mark.parametrize("family", tiny.ARCHITECTURES)
def test_logprobs_entropy_and_gradients_are_the_stock_models(family, fast_paths, monkeypatch):
    monkeypatch.setattr(CPU_SIZES, "logit_chunk", 5 * len(tiny.WORDS))
    model = tiny.make_model(family)
    if family == "gemma2":  # some releases of transformers drop the soft cap under SDPA
        model.set_attn_implementation("eager")
    policy = wrap(model, 0.7, fast_paths=fast_paths, gradient_checkpointing=True)
    assert policy.body.is_packed == (fast_paths and model._supports_attention_backend)

    everything = stock_logprobs(model, ROWS, 0.7)
    expected = everything.gather(1, ROWS.targets[:, None]).squeeze(1)
    expected = torch.stack([expected, -(everything.exp() * everything).sum(1)])
    found = torch.stack([x[ROWS.mask] for x in policy.outputs(ROWS)[:2]])
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)
    weights = torch.randn(found.shape)
    for scores in (found, expected):
        (scores * weights).sum().backward()
    for ours, theirs in zip(policy.module.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=5e-4, rtol=1e-4)


def test_logits_0_and_1_at_half_temperature():
    hidden, layer = torch.ones(2, 1), torch.nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[0.0], [1.0]])
    targets = head.Targets(torch.tensor([0, 1]), with_entropy=True)
    logprobs, entropy = head.LanguageHead(layer, PLAIN)(
        hidden, head.LogitTransform().with_temperature(0.5), targets
    )
    assert logprobs.exp().tolist() == pytest.approx([0.119, 0.881], abs=1e-3)
    assert entropy.tolist() == pytest.approx([0.365] * 2, abs=1e-3)


def test_truncated_logprobs_and_their_gradient():
    torch.manual_seed(0)
    hidden, layer = torch.randn(3, 4, requires_grad=True), torch.nn.Linear(4, 9)
    logits, support = layer(hidden), [1, 4, 2]
    ids = torch.stack([logits[0].argmax(), logits[1].argmax(), logits[2].argmin()])
    expected = torch.stack(
        [z[i] - z.topk(k).values.logsumexp(0) for z, i, k in zip(logits, ids, support, strict=True)]
    )
    found = head.LanguageHead(layer, PLAIN)(
        hidden, None, head.Targets(ids, torch.tensor(support), True)
    )
    torch.testing.assert_close(found[0], expected)
    assert found[1, 0] == 0 and found[1].isfinite().all()
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sum(), hidden) for x in (found[0], expected))
    )


@pytest.mark.parametrize("fast_paths", [True, False])
def test_a_row_scores_the_same_alone_and_beside_one_50_tokens_longer(world, fast_paths):
    options = BodyOptions(torch.device("cpu"), fast_paths=fast_paths)
    scorer = Scorer.load(
        find_model("", str(world.model("gpt2", True)), False), options, torch.float32
    )
    policy = wrap(tiny.make_model("gpt2"), fast_paths=fast_paths)
    scorer.calibrate()
    both = answered([[7] * 30, [5, 6]], [[8] * 25, [9, 9, 0]])
    for read in (policy.logprobs, scorer.values, scorer.outputs):
        alone = read(both[[1]])[0]
        torch.testing.assert_close(read(both)[1, : len(alone)], alone, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ids_beyond_16_bits_and_fp32_results(dtype):
    model = tiny.make_model(vocab_size=2100)
    rows = answered([[2049], [2048]], [[2049], [2049]])
    found = wrap(model, dtype=dtype).logprobs(rows).squeeze(1)
    expected = stock_logprobs(model, rows).gather(1, rows.targets[:, None]).squeeze(1)
    assert found.dtype == torch.float32 and abs(expected[0] - expected[1]) > 0.3
    torch.testing.assert_close(found, expected, atol=0.1, rtol=0)


def test_fp32_logits_and_residual_each_lower_the_error():
    """A large stream with small increments, and large logits, as trained models have."""
    model = tiny.make_model(num_hidden_layers=12, initializer_range=0.05, tie_word_embeddings=False)
    model.model.embed_tokens.weight.data *= 20
    model.lm_head.weight.data = 10 * model.lm_head.weight.data + 3
    rows = answered([[5]], [[*range(5, 60)] * 3])

    def error(logprobs):
        return (logprobs.flatten() - exact.flatten()).abs().mean()

    stock = stock_logprobs(model.bfloat16(), rows).float().gather(1, rows.targets[:, None])
    exact = stock_logprobs(model.float(), rows).gather(1, rows.targets[:, None])
    plain, wide = (
        wrap(model, dtype=torch.bfloat16, fp32_residual=x).logprobs(rows) for x in (False, True)
    )
    assert error(stock) > 1.5 * error(plain) > 1.5**2 * error(wide)


def test_a_shared_start_is_computed_once():
    assert len(PackedLayout(ROWS[[0, 2, 1, 3]], PLAIN).ids) == 9 + 4 + 6


def test_a_model_that_packing_would_change_runs_padded(notes):
    model = tiny.make_model()
    # Mixing neighbours outside attention is harmless with right padding, and wrong when packed.
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out.cumsum(1))
    policy = wrap(model)
    expected = stock_logprobs(model, ROWS).gather(1, ROWS.targets[:, None]).squeeze(1)
    torch.testing.assert_close(policy.logprobs(ROWS)[ROWS.mask], expected, atol=1e-5, rtol=1e-5)
    assert "a packed pass gave other results" in notes[0]


def test_a_head_that_we_cannot_reproduce_is_refused():
    model = tiny.make_model()
    model.register_forward_hook(lambda _, __, out: type(out)(logits=out.logits.relu()))
    with pytest.raises(rlhf.RLHFError, match="not supported"):
        wrap(model)


def test_only_modules_that_a_kernel_reproduces_are_fused():
    llama, gemma = (tiny.make_model(family).model.norm for family in ("llama", "gemma2"))
    gpt2 = tiny.make_model("gpt2").transformer.h[0]
    neox = tiny.make_model("gpt_neox").gpt_neox.layers[0]
    gated = tiny.make_model("qwen3_5_text").model.layers[0].linear_attn.norm
    gated_first = tiny.make_model("bamba").model.layers[0].mamba.norm
    fused, others = [llama, gemma, gated, gpt2.mlp.act], [gated_first, neox.mlp.act]
    replace_formulas(torch.nn.ModuleList(fused + others), PLAIN, Changes())
    assert [module for module in fused + others if "forward" in vars(module)] == fused


def test_a_model_keeps_its_own_layers_if_ours_give_other_results(notes, monkeypatch):
    """This fault shows only at the model's width, where no module's own probe can see it."""
    silu = ACTIVATIONS["silu"]
    monkeypatch.setitem(ACTIVATIONS, "silu", lambda x: silu(x) * (1 if x.shape[-1] == 16 else 2))
    model = tiny.make_model()
    policy = wrap(model)
    expected = stock_logprobs(model, ROWS).gather(1, ROWS.targets[:, None]).squeeze(1)
    torch.testing.assert_close(policy.logprobs(ROWS)[ROWS.mask], expected, atol=1e-5, rtol=1e-5)
    assert notes == ["This model keeps its own layers, which is slower: ours gave other results."]
    assert policy.body.is_packed and not policy.installed.formulas


@pytest.mark.parametrize("family", ["granitemoeshared", "exaone_moe", "afmoe"])
def test_a_token_that_rounding_sends_to_another_expert_costs_no_fast_path(family, notes):
    policy = wrap(tiny_model(family), dtype=torch.bfloat16)
    assert policy.body.is_packed and policy.installed.formulas and not notes


def test_attention_sinks_are_never_dropped_however_small(notes):
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16}
    model = tiny.make_model("gpt_oss", num_local_experts=2, num_experts_per_tok=2, **sizes)
    for block in model.model.layers:
        block.self_attn.sinks.data.fill_(-20)
    policy = wrap(model, dtype=torch.bfloat16)
    policy.logprobs(ROWS).sum().backward()
    assert policy.body.is_packed and not notes
    assert all(block.self_attn.sinks.grad.all() for block in policy.module.model.layers)


def test_a_tensor_that_our_attention_would_ignore_keeps_a_model_padded(notes):
    model = tiny.make_model()
    model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"bias": torch.zeros(4)}), with_kwargs=True
    )
    assert not wrap(model).body.is_packed and "its attention takes `bias`" in notes[-1]
