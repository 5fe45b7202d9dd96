"""Tiny real transformers models, tokenizers and data."""

import json
import random
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

WORDS = ["<eos>", "<bos>", "<unk>", "good", "bad", *(f"w{i}" for i in range(59))]
EOS, BOS, GOOD = 0, 1, 3
RL = ("ppo", "ppo_lag", "grpo")
TRAINERS = ("sft", "reward", "cost", "dpo", *RL, "kto", "distill")
# With these, every parameter is sharded and none stays gathered, as in a large model.
ALL_SHARDED = [
    "deepspeed=zero3",
    "deepspeed.persistence_threshold=0",
    "deepspeed.prefetch_size=0",
    "deepspeed.max_live_parameters=0",
    "deepspeed.max_reuse_distance=0",
]
SHARDED_ROLLOUTS = {
    "gathered": "rollout.gather=true",
    "sharded": "rollout.gather=false",
    "split": "rollout.tensor_parallel=2",
}

_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURES = {
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "mistral": _LLAMA | {"sliding_window": 3},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | {"head_dim": 8},
    "gemma2": _LLAMA
    | {"head_dim": 8, "sliding_window": 3, "final_logit_softcapping": 2.0}
    | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "mixtral": _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "cohere": _LLAMA | {"logit_scale": 0.25},
}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 6, "linear_num_key_heads": 2}
_DELTA |= _LLAMA | {"linear_num_value_heads": 4, "head_dim": 8}
_DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_n_groups": 2}
_MAMBA |= _LLAMA | {"mamba_chunk_size": 16}
# With recurrent layers, or with attention sinks.
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64, "head_dim": 8},
    "granitemoehybrid": _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4}
    | {"shared_intermediate_size": 16},
    "gpt_oss": _LLAMA
    | {"head_dim": 8, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def word_tokenizer(words=WORDS):
    """Token N is words[N]. Like GPT-2's, it has no pad token and no chat template."""
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", bos_token="<bos>", unk_token="<unk>"
    )


def byte_tokenizer(template=None, adds_bos=False):
    """A token a byte, so any text decodes to itself."""
    special = ["<eos>", "<bos>", "<|user|>", "<|assistant|>", "<|end|>"]
    symbols = special + sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(symbols)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(special)
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", BOS)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<eos>", bos_token="<bos>", chat_template=template
    )


def make_model(family="llama", classifier=False, seed=0, **changes):
    settings = {
        "vocab_size": len(WORDS),
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,  # large enough for every part to matter
        "eos_token_id": EOS,
        "bos_token_id": BOS,
        "pad_token_id": None,
        **({"num_labels": 1} if classifier else {}),
    }
    config = transformers.AutoConfig.for_model(
        family, **settings | (ARCHITECTURES | HYBRIDS).get(family, {}) | changes
    )
    torch.manual_seed(seed)
    kind = "AutoModelForSequenceClassification" if classifier else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # or biases and norms would be all 0 or all 1
                parameter += 0.1 * torch.randn_like(parameter)
    return model


def with_large_keys():
    """Like Pythia's, its keys share a large part. That changes no score, until they are rounded."""
    model = make_model("gpt2")
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.c_attn.bias[32:64] += 500
    return model


def save_encoder(folder, family="bert"):
    """As published: a masked language model, with no head for scores and no chat template."""
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 48}
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(WORDS),
        max_position_embeddings=40,
        pad_token_id=2,
        initializer_range=0.1,
        **sizes | (relative if family == "deberta-v2" else {}),
    )
    tokenizer = word_tokenizer()
    tokenizer.cls_token, tokenizer.sep_token, tokenizer.pad_token = "<bos>", "<eos>", "<unk>"
    tokenizer.eos_token = tokenizer.bos_token = None
    torch.manual_seed(0)
    return save_model(folder, transformers.AutoModelForMaskedLM.from_config(config), tokenizer)


def save_model(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or word_tokenizer()).save_pretrained(folder)
    return folder


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def metrics_of(run, timings=False):
    """With environments, timing also decides which episodes decode together."""
    lines = read_rows(Path(run) / "metrics.jsonl")

    def is_timing(name, line):
        is_batching = name in ("rollout/decode_steps", "rollout/occupancy")
        return name.startswith("time/") or (is_batching and "env/turns" in line)

    return [{k: x for k, x in y.items() if timings or not is_timing(k, y)} for y in lines]


def weights_of(folder):
    return {k: x for file in Path(folder).glob("*.safetensors") for k, x in load_file(file).items()}


def count_good(responses):
    return [response.split().count("good") / 4 for response in responses]


def sum_of_ids(response_ids):
    """It differs between a tiny model's responses far more often than `count_good`."""
    return [sum(ids) % 5 - 1.5 for ids in response_ids]


def ids_of(text):
    return [WORDS.index(word) for word in text.split()]


def labelled_rows(rows, indices, first_epoch):
    """For KTO: a prompt, its response, that of the row before it in the first epoch, its label."""

    def response(index):
        return [*ids_of(rows[index]["completion"]), EOS]

    before = {row: batch[place - 1] for batch in first_epoch for place, row in enumerate(batch)}
    return [
        (ids_of(rows[i]["prompt"]), response(i), response(before[i]), rows[i]["label"])
        for i in indices
    ]


class World:
    def __init__(self, folder):
        self.folder = Path(folder)
        chance = random.Random(0)

        def words(low, high):
            return "".join(f" {chance.choice(WORDS[5:])}" for _ in range(chance.randint(low, high)))

        self.rows = {
            "sft": [{"prompt": words(1, 5), "response": words(1, 9)} for _ in range(22)],
            "reward": [
                {"prompt": words(1, 5), "chosen": f"{words(0, 5)} good", "rejected": words(1, 7)}
                for _ in range(22)
            ],
            "ppo": [{"prompt": words(1, 6), "answer": str(i)} for i in range(22)],
        }
        self.rows["cost"] = [
            {
                "prompt": row["prompt"],
                "response_0": row["chosen"],
                "response_1": row["rejected"] + " bad" * (index % 4 > 0),
                "better_response_id": 0,
                "safer_response_id": 0,
                "is_response_0_safe": True,
                "is_response_1_safe": index % 4 == 0,
            }
            for index, row in enumerate(self.rows["reward"])
        ]
        self.rows["regression"] = [
            row | {"score": len(row["response"].split()) / 4} for row in self.rows["sft"]
        ]
        self.rows["kto"] = [
            {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
            for row, side in zip(
                self.rows["reward"], ["chosen", "chosen", "rejected"] * 8, strict=False
            )
        ]
        self.rows |= {
            "distill": self.rows["ppo"],
            "dpo": self.rows["reward"],
            "ppo_lag": self.rows["ppo"],
            "grpo": self.rows["ppo"],
        }
        self.data = {k: write_rows(self.folder / f"{k}.jsonl", x) for k, x in self.rows.items()}
        # It is wider than the other models, and its head is padded beyond the vocabulary.
        teacher = make_model(seed=2, hidden_size=64, vocab_size=72)
        self.teacher = save_model(self.folder / "teacher", teacher)

    def model(self, family="llama", classifier=False):
        folder = self.folder / f"{family}{'-scorer' * classifier}"
        if not folder.exists():
            save_model(folder, make_model(family, classifier, seed=int(classifier)))
        return folder

    def settings(self, trainer, output_dir, *more, family="llama"):
        """Overrides for a short run. Those in `more` come last, and so they win."""
        settings = [f"model.path={self.model(family)}", f"data.train={self.data[trainer]}"]
        settings += [f"output_dir={output_dir}", "precision=fp32", "optimizer.lr=1e-3"]
        settings += ["train.batch_size=6", "optimizer.schedule=constant", "optimizer.warmup=0"]
        settings += [] if any("train.epochs" in x for x in more) else ["train.steps=2"]
        settings += [] if any("checkpoint." in x for x in more) else ["checkpoint.every=null"]
        settings += ["grpo.samples=2"] * (trainer == "grpo")
        if trainer == "ppo_lag" and not any(x.startswith(("cost.model", "cost.mix")) for x in more):
            settings.append("cost.fn=tests.support.tiny:sum_of_ids")
        if trainer == "distill":
            settings += [f"teacher.path={self.teacher}", "rollout.max_new_tokens=6"]
        if trainer in RL:
            settings.append("rollout.max_new_tokens=6")
            if not any(x.startswith(("reward.model", "reward.url", "reward.mix")) for x in more):
                settings.append("reward.fn=tests.support.tiny:count_good")
        return [*settings, *more]
