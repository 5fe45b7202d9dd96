"""A tiny model of any family that transformers has, and the checks that a family has to pass."""

import copy
import dataclasses
import functools
import json
import warnings
from contextlib import ExitStack

import peft
import torch
import transformers

import rlhf
from rlhf.models.classes import language_model_class
from rlhf.models.loading.source import find_model
from rlhf.models.policy import Policy
from rlhf.run import Run
from rlhf.sampler import padded
from rlhf.sampler.decoders import CachedDecoder
from rlhf.trainers.api import AnyTrainer, build_trainer
from tests.support import tiny
from tests.support.policies import answered

# A value for each name that configs use for a size. A family gets those that its config has.
_SIZES = {
    32: "hidden_size n_embd d_model embed_dim dim emb_dim embedding_dim word_embed_proj_dim "
    "embedding_size lru_width attention_hidden_size out_hidden_size input_embedding_size "
    "output_embedding_size projection_dim",
    48: "intermediate_size n_inner ffn_dim d_ff dff ffn_hidden_size decoder_ffn_dim dim_ff d_inner "
    "encoder_ffn_dim intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size kv_lora_rank q_lora_rank o_lora_rank index_head_dim "
    "moe_shared_expert_intermediate_size moe_latent_size",
    8: "head_dim d_head dim_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim swa_head_dim "
    "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size "
    "hidden_size_per_layer_input laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads rotary_dim swa_num_attention_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    2: "num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
    "linear_num_key_heads swa_num_key_value_heads zero_expert_num o_groups",
    1: "n_group topk_group first_k_dense_replace n_groups depth",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    # Lengths at which a model changes its ways. The `LONG_ROWS` go beyond all of them.
    6: "sliding_window sliding_window_size window_size attention_window_size keep_window_size "
    "attention_chunk_size log_scaling_n_floor index_topk",
    12: "original_max_position_embeddings floor_scale",
    256: "max_position_embeddings n_positions max_seq_len",
    len(tiny.WORDS): "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
_COMMON = {name: size for size, names in _SIZES.items() for name in names.split()}
_COMMON |= {"initializer_range": 0.1, "eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS}
_COMMON |= {"pad_token_id": 2}
_COMMON |= {"index_n_heads": 32}  # with few, sparse attention has ties among its zero scores
# What the text config of a family needs besides, in order to be consistent at that size.
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16}
_QWEN_VL = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 12}
_LONGROPE |= {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0, 8.0, 16.0, 32.0]}
_SPECIAL = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _QWEN_VL["rope_parameters"] | {"rope_theta": 1e4}}
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"num_key_value_heads": 4, "swa_num_key_value_heads": 4},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1},
    "longcat_flash": {"head_dim": 8},
    "emu3": {"vocabulary_map": {"<image>": 63, "<|extra_200|>": 62}},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {"projector_input_dim": 32, "projector_output_dim": 32},
    "mamba2": {"head_dim": 16},
    "moshi": {"sliding_window": 256},  # as published, its whole context: only its cache applies it
    "phi3": {"rope_parameters": _LONGROPE},
    "phi4_multimodal": {"rope_parameters": _LONGROPE},
    "phimoe": {"rope_parameters": _LONGROPE | {"short_mscale": 1.0, "long_mscale": 1.5}}
    | {"router_jitter_noise": 0.5},  # only experts within this of the best give a gradient
    "qwen2_vl_text": _QWEN_VL,
    "qwen2_5_vl_text": _QWEN_VL,
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 8}
    | {"indexer_budget": 16, "indexer_compress_ratio": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "youtu": {"pad_token_id": None},  # transformers would zero that row on every load
    "zamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_hidden_layers": 6,
        "attention_hidden_size": 64,
    },
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}

STAGES = ("sft", "lora", "grpo", "fp32", "bf16")
ROWS = [("w1 w2", " w3 good w5"), ("w1 w2", " w9"), ("w7", " w8 w8 w20 w21 w3 bad"), ("w4", " w6")]
_IDS = torch.randint(5, 60, (4, 24), generator=torch.Generator().manual_seed(0)).tolist()
# The first three share a prefix. The second and third end on either side of the original context.
_PROMPTS = [_IDS[0][:3], _IDS[0][:3], _IDS[0][:3], _IDS[3][:14]]
LONG_ROWS = answered(_PROMPTS, [_IDS[0][3:], _IDS[1][:9], _IDS[2][:10], _IDS[3][14:19]])


def tiny_config(cls, **changes):
    fields = {field.name for field in dataclasses.fields(cls)}
    settings = {name: x for name, x in _COMMON.items() if name in fields}
    if "kv_lora_rank" in fields:  # latent attention has as many key heads as query heads
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    if fields & {"router_aux_loss_coef", "aux_loss_coef"} and "output_router_logits" in fields:
        settings["output_router_logits"] = True
    if "use_sliding_window" in fields:
        settings |= {"use_sliding_window": True}
        settings |= {"max_window_layers": 2} if "max_window_layers" in fields else {}
    if cls.sub_configs:
        default = cls()
        for name in cls.sub_configs:
            if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
                settings[name] = tiny_config(type(part)).to_dict()
    return cls(**settings | _SPECIAL.get(cls.model_type, {}) | changes)


def tiny_model(family, **changes):
    config = tiny_config(transformers.CONFIG_MAPPING[family], **changes)
    torch.manual_seed(0)
    model = language_model_class(config).from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():  # a projection that starts at 0 would hide what feeds it
                parameter.normal_(std=0.05)
    return model


@torch.no_grad()
def stock_loss(model, with_router_loss=False):
    """The SFT loss of `ROWS`, from transformers' own forward pass on one row at a time."""
    total = count = 0
    text = model.config.get_text_config()
    for prompt, response in ROWS:
        targets = [*tiny.ids_of(response), tiny.EOS]
        ids = torch.tensor([tiny.ids_of(prompt) + targets])
        output = model(input_ids=ids, use_cache=False)
        logits = output.logits[0, -len(targets) - 1 : -1].double()
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(targets), reduction="sum")
        if with_router_loss and getattr(output, "aux_loss", None) is not None:
            coef = getattr(text, "router_aux_loss_coef", None) or text.aux_loss_coef
            total += coef * output.aux_loss * len(targets)
        count += len(targets)
    return (total / count).item()


class Family:
    """Saves a tiny model. Each check raises an RLHFError or an AssertionError, or passes."""

    def __init__(self, family, folder):
        self.folder, self.start = folder, folder / "start"
        self._fast_paths = {}  # by precision
        self.why_padded = None  # in either precision
        model = tiny_model(family)
        self.cls = type(model)
        model.save_pretrained(self.start)
        tiny.word_tokenizer().save_pretrained(folder / "tokenizer")
        self.rows = tiny.write_rows(
            folder / "rows.jsonl", [{"prompt": x, "response": y} for x, y in ROWS]
        )
        self.first_loss = stock_loss(self.load(self.start), with_router_loss=True)

    def load(self, folder, **options):
        model, report = self.cls.from_pretrained(folder, output_loading_info=True, **options)
        assert not report["missing_keys"] and not report["mismatched_keys"], report
        return model

    def check_sft(self):
        """The first loss is stock's, and stock gives the export the trained model's loss."""
        result = self._sft("sft")
        stored = (
            json.loads((x / "config.json").read_text()) for x in (self.start, result.export_dir)
        )
        assert len({config["architectures"][0] for config in stored}) == 1, "another architecture"
        assert tiny.weights_of(result.export_dir).keys() == tiny.weights_of(self.start).keys(), (
            "the export names its weights differently"
        )
        ropes = [
            getattr(
                transformers.AutoConfig.from_pretrained(x).get_text_config(), "rope_parameters", 0
            )
            for x in (self.start, result.export_dir)
        ]
        assert ropes[0] == ropes[1], ropes

    def check_lora(self):
        """The same with LoRA. The adapter gives that loss too, in peft and as a run's start."""
        result = self._sft("lora")
        adapter = self.folder / "lora/adapter"
        idle = [k for k, x in tiny.weights_of(adapter).items() if "lora_B" in k and not x.any()]
        with warnings.catch_warnings(action="ignore"):
            in_peft = peft.PeftModel.from_pretrained(self.load(self.start), adapter)
        _assert_close("the adapter in peft", stock_loss(in_peft), result.metrics["eval/loss"])
        source = find_model("model.path", str(adapter), False)
        merged = source.load(source.language_model_class, torch.float32)
        _assert_close("the adapter as a start", stock_loss(merged), result.metrics["eval/loss"])
        return idle

    def check_grpo(self):
        """The sampler's log-probs are the trainer's, and the export loads."""
        result = self._train("grpo")
        gap = result.metrics["precision/sampler_gap"]
        assert gap < 1e-3, f"the sampler's log-probs are off by {gap:.2g}"
        self.load(result.export_dir)

    def check_fp32(self):
        self._check_long_rows("fp32", torch.max, 1e-3)

    def check_bf16(self):
        """Rounding may send a token to another expert, so the typical token is compared."""
        self._check_long_rows("bf16", torch.median, 0.03)
        # The checks at loading are looser in 16 bits, where they could miss a small fault.
        unsound = self._fast_paths["bf16"] - self._fast_paths.get("fp32", self._fast_paths["bf16"])
        assert not unsound, f"only fp32 shows that it can't use {min(unsound)}"

    def _check_long_rows(self, precision, typical, tolerance):
        """On rows longer than any window: log-probs, their gradients, and the sampler's."""

        def compare(what, ours, expected):
            gap = typical((ours - expected).abs()).item()
            assert gap < tolerance, f"{what} are off by {gap:.2g}"

        expected, needed = self._stock_on_long_rows
        rows, config = LONG_ROWS, self._config(precision)
        prompts = [" ".join(tiny.WORDS[x] for x in _IDS[1][:size]) for size in (2, 5, 9, 15)]
        prompts = tiny.write_rows(self.folder / "prompts.jsonl", [{"prompt": x} for x in prompts])
        config.data.train = str(prompts)
        with ExitStack() as cleanup:
            trainer = build_trainer(Run(config, cleanup))
            engine = trainer.actor.policy
            together = engine.model.likelihoods(rows)[rows.mask]
            weights = {k: x for k, x in engine.model.module.named_parameters() if x.requires_grad}
            lacking = (needed & weights.keys()) - _with_gradient(together, weights)
            assert not lacking, f"{min(lacking)} has no gradient"
            with torch.no_grad():
                alone = [engine.model.likelihoods(rows[[row]])[0] for row in range(len(rows))]
                for row, ours in enumerate(together.split(rows.response_lengths.tolist())):
                    compare(f"beside other rows, row {row}'s log-probs", ours, alone[row])
            compare("the log-probs of long rows", together, expected)
            rollout = trainer.actor.rollout(trainer.data.train.prompts(range(4)), 1)
            trained = engine.infer_tokens(rollout.sequences, Policy.logprobs)
            compare("the sampler's log-probs on long rows", rollout.logprobs, trained)
            self.why_padded = self.why_padded or engine.model.installed.why_padded
            self._fast_paths[precision] = _fast_paths_of(engine.model.body)

    @functools.cached_property
    def _stock_on_long_rows(self):
        """The log-probs of a row at a time, and the names of the weights that have a gradient."""
        model = self.load(self.start, attn_implementation="eager")
        rows = (torch.tensor([ids]) for ids in LONG_ROWS.tolist())
        logits = torch.cat([model(input_ids=ids, use_cache=False).logits[0] for ids in rows])
        logprobs = logits[LONG_ROWS.predictors].log_softmax(-1)
        logprobs = logprobs.gather(1, LONG_ROWS.targets[:, None])[:, 0]
        weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
        return logprobs.detach(), _with_gradient(logprobs, weights, above=1e-4)

    def _sft(self, name):
        result = self._train(name)
        before, step = tiny.metrics_of(self.folder / name)
        _assert_close("the first loss", step["loss"], self.first_loss)
        assert step["eval/loss"] < before["eval/loss"], "the loss did not fall"
        _assert_close("the export", stock_loss(self.load(result.export_dir)), step["eval/loss"])
        return result

    def _train(self, stage):
        return AnyTrainer(self._config(stage)).fit()

    def _config(self, stage):
        config = copy.deepcopy(stage_config(stage))
        config.model.path, config.model.tokenizer = str(self.start), str(self.folder / "tokenizer")
        config.data.train, config.output_dir = str(self.rows), str(self.folder / stage)
        if stage in ("sft", "lora"):
            config.data.eval = str(self.rows)
        return config


@functools.cache
def stage_config(stage):
    """Hydra takes longer than a tiny model's step, so each of the `STAGES` is composed once."""
    settings = ["model.path=model", "data.train=rows.jsonl", "precision=fp32", "deepspeed=zero0"]
    settings += ["train.steps=1", f"train.batch_size={len(ROWS)}", "checkpoint.every=null"]
    settings += ["optimizer.lr=1e-3", "optimizer.warmup=0", "optimizer.schedule=constant"]
    if stage == "lora":
        settings.append("lora.rank=2")
    if stage in ("sft", "lora"):
        return rlhf.load_config("sft", settings)
    settings += ["reward.fn=tests.support.tiny:sum_of_ids", "rollout.max_new_tokens=4"]
    if stage != "grpo":
        settings += [f"precision={stage}", "rollout.max_new_tokens=10"]
    return rlhf.load_config("grpo", [*settings, "grpo.samples=2"])


def _fast_paths_of(body):
    decoding = padded._decodings.get(body)
    used = {
        "packed rows": body.is_packed,
        "our formulas": body.installed.formulas,
        "the paged cache": decoding is None,
        "a cache": decoding is None or decoding.decoder_class is CachedDecoder,
    }
    return {name for name, is_used in used.items() if is_used}


def _with_gradient(logprobs, weights, above=0):
    gradients = torch.autograd.grad(logprobs.sum(), list(weights.values()), materialize_grads=True)
    return {name for name, x in zip(weights, gradients, strict=True) if x.abs().max() > above}


def _assert_close(what, ours, stock):
    assert abs(ours - stock) < 2e-5 * abs(stock), f"{what}: {ours:.6f} against {stock:.6f}"
