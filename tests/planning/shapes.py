"""The shapes of large models, as folders that hold only config.json."""

import json

SHAPES = {
    "qwen2.5-0.5b": ("qwen2", 151936, 896, 4864, 24, 14, 2, True),
    "qwen2.5-1.5b": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "qwen2.5-7b": ("qwen2", 152064, 3584, 18944, 28, 28, 4, False),
    "shallow-1.5b": ("qwen2", 151936, 4096, 32768, 2, 32, 4, True),  # made up: quick to build
    "llama-7b": ("llama", 32001, 4096, 11008, 32, 32, 32, False),
    "qwen3-8b": ("qwen3", 151936, 4096, 12288, 36, 32, 8, False),
    "qwen3-32b": ("qwen3", 151936, 5120, 25600, 64, 64, 8, False),
    "llama-70b": ("llama", 128256, 8192, 28672, 80, 64, 8, False),
    "gpt-j-6b": ("gptj", 50400, 4096, 16384, 28, 16, 16, False),
}
_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)


def config_folder(parent, name, **changes):
    config = dict(zip(_KEYS, SHAPES[name], strict=True)) | {"dtype": "bfloat16"}
    config["max_position_embeddings"] = 32768 if name.startswith("qwen") else 2048
    config |= ({"head_dim": 128} if name.startswith("qwen3") else {}) | changes
    (parent / name).mkdir(exist_ok=True)
    (parent / name / "config.json").write_text(json.dumps(config))
    return parent / name
