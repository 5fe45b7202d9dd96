"""Tiny random models that see images, with their tokenizers and processors."""

import json

import numpy as np
import torch
import transformers
from PIL import Image

from rlhf.images import table
from rlhf.images.files import read_image
from rlhf.images.processor import ImageProcessor
from tests.support import tiny

_TEXT = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
_TEXT |= {"max_position_embeddings": 1024, "initializer_range": 0.2}
_TEXT |= {"eos_token_id": tiny.EOS, "bos_token_id": tiny.BOS, "pad_token_id": None}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
_TOWER |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "depth": 2, "num_heads": 2}
_QWEN_TOWER |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_HYBRID |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"head_dim": 16, "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5}}

_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_IDEFICS = {
    "tokens": {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
        "end_of_utterance_token": "<end_of_utterance>",
    },
    "more_tokens": _TILES,
    "marker": "<image>",
    "config": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _TOWER}
    | {"scale_factor": 2, "pad_token_id": None},
    "ids": {"image_token_id": "<image>"},
    "images": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    "processor": {"image_seq_len": 4},
}
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
    "more_tokens": ["<|vision_start|>", "<|vision_end|>"],
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "ids": {
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    },
    "classes": ("Qwen3VLProcessor", "Qwen2VLImageProcessor"),
    "images": {"size": {"shortest_edge": 256, "longest_edge": 1536}, "patch_size": 4},
    "processor": {},
}


def _qwen(text, **tower):
    text = _TEXT | {"rope_parameters": _ROPE} | text
    return _QWEN | {"config": {"text_config": text, "vision_config": _QWEN_TOWER | tower}}


_FAMILIES = {
    "idefics3": _IDEFICS | {"classes": ("Idefics3Processor", "Idefics3ImageProcessor")},
    "smolvlm": _IDEFICS | {"classes": ("SmolVLMProcessor", "SmolVLMImageProcessor")},
    "qwen3_vl": _qwen({}, deepstack_visual_indexes=[0, 1]),
    "qwen3_vl_moe": _qwen(_EXPERTS, deepstack_visual_indexes=[0]),
    "qwen3_5": _qwen(_HYBRID),
    "gemma3": {
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "marker": "<start_of_image>",
        "config": {
            "text_config": _TEXT
            | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
            | {"query_pre_attn_scalar": 8},
            "vision_config": _TOWER | {"vision_use_head": False},
            "mm_tokens_per_image": 16,
        },
        "ids": {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
        },
        "classes": ("Gemma3Processor", "Gemma3ImageProcessor"),
        "images": {"size": {"height": 16, "width": 16}},
        "processor": {"image_seq_length": 16},
    },
    "llava": {
        "tokens": {"image_token": "<image>"},
        "marker": "<image>",
        "config": {
            "text_config": _TEXT | {"model_type": "llama"},
            "vision_config": _TOWER | {"model_type": "clip_vision_model"},
            "image_seq_length": 16,
        },
        "ids": {"image_token_index": "<image>"},
        "classes": ("LlavaProcessor", "CLIPImageProcessor"),
        "images": {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}},
        "processor": {"patch_size": 4, "vision_feature_select_strategy": "default"}
        | {"num_additional_image_tokens": 1},
    },
}
FAMILIES = tuple(_FAMILIES)
_TEMPLATE = (
    "{% for m in messages %}<|{{ 'assistant' if m.role == 'assistant' else 'user' }}|>"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def vlm_tokenizer(family):
    """`tiny.byte_tokenizer`, with the family's tokens for images, and a chat template."""
    about = _FAMILIES[family]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.byte_tokenizer().backend_tokenizer,
        eos_token="<eos>",
        bos_token="<bos>",
        chat_template=_TEMPLATE.replace("MARKER", about["marker"]),
        **about["tokens"],
    )
    tokenizer.add_tokens(about.get("more_tokens", []), special_tokens=True)
    return tokenizer


def make_vlm(family, seed=0, **tower):
    about, vocabulary = _FAMILIES[family], vlm_tokenizer(family).get_vocab()
    ids = {name: vocabulary[token] for name, token in about["ids"].items()}
    settings = json.loads(json.dumps(about["config"]))
    settings["vision_config"] |= tower
    config = transformers.AutoConfig.for_model(family, **settings, **ids)
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # large enough for every part to matter
            parameter += (0.1 if parameter.std() < 0.1 else 0) * torch.randn_like(parameter)
    return model


def save_vlm(folder, family, seed=0, **tower):
    """As published: the weights, the tokenizer and the processor's two files."""
    about = _FAMILIES[family]
    tiny.save_model(folder, make_vlm(family, seed, **tower), vlm_tokenizer(family))
    processor, images = about["classes"]
    files = {
        "processor_config.json": about["processor"],
        "preprocessor_config.json": about["images"] | {"image_processor_type": images},
    }
    for name, settings in files.items():
        (folder / name).write_text(json.dumps(settings | {"processor_class": processor}))
    return folder


def noise(seed, width=32, height=16):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def image_ids(model, *pictures):
    """For each picture, its ids with the tokens that the family puts around it."""
    family = model.config.model_type
    about, tokenizer = _FAMILIES[family], vlm_tokenizer(family)
    settings = about["images"] | {"image_processor_type": about["classes"][1]}
    processor, found = ImageProcessor(model.config, settings), []
    for picture in pictures:
        image = processor.image(read_image(picture))
        text = processor.family.expanded(tokenizer.convert_ids_to_tokens, image.grid, image.tokens)
        own = iter(image.ids)
        found.append(
            [next(own) if x == processor.placeholder_id else x for x in tokenizer.encode(text)]
        )
    return found


def stock_inputs(model, ids):
    """What stock transformers takes for one row."""
    inputs = {"input_ids": torch.tensor([table.stock_ids(ids)])}
    if images := table.images_in(ids):
        tensors = images[0].processor.stock([[x.file.open() for x in images]], return_tensors="pt")
        inputs |= {name: x for name, x in tensors.items() if name != "num_crops"}
        kinds = table.is_image(torch.tensor([ids])).long()
        if model.config.model_type == "gemma3":
            inputs["token_type_ids"] = kinds
        if "qwen" in model.config.model_type:
            inputs["mm_token_type_ids"] = kinds
    return inputs


def stock_logits(model, rows):
    """[N, V] before each response token, from the stock model on one row at a time."""
    each = (model(**stock_inputs(model, ids), use_cache=False).logits[0] for ids in rows.tolist())
    return torch.cat(list(each))[rows.predictors]


def stock_likelihoods(model, rows):
    """[N]"""
    return stock_logits(model, rows).log_softmax(-1).gather(1, rows.targets[:, None])[:, 0]


class Gallery:
    """Models, pictures and data for each trainer. All rows with an image have the same text."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(exist_ok=True)
        for number in range(4):
            noise(number, 16 + 8 * number).save(folder / f"{number}.png")
        asked = [{"prompt": "What?", "image": f"{number}.png"} for number in range(4)]
        asked += [{"prompt": f"And {number}?"} for number in range(4)]
        rows = {
            "sft": [x | {"response": "ab"} for x in asked],
            "reward": [x | {"chosen": "ab", "rejected": "c"} for x in asked],
            "kto": [
                x | {"completion": "abcd"[i % 4], "label": i % 2 == 0} for i, x in enumerate(asked)
            ],
        }
        rows |= {"dpo": rows["reward"], "ppo": asked, "grpo": asked}
        # On two ranks, each step of two rows leaves one without an image.
        order = [0, 4, 1, 5, 6, 7, 2, 3]
        self.data = {
            name: tiny.write_rows(folder / f"{name}.jsonl", [own[x] for x in order])
            for name, own in rows.items()
        }

    def model(self, family):
        if not (self.folder / family).exists():
            save_vlm(self.folder / family, family)
        return self.folder / family

    def settings(self, trainer, run, *more, family="idefics3"):
        own = [f"model.path={self.model(family)}", f"data.train={self.data[trainer]}"]
        own += [f"output_dir={run}", "precision=fp32", "train.batch_size=2", "train.steps=3"]
        own += [
            "optimizer.lr=1e-3",
            "optimizer.eps=1e-3",
            "optimizer.warmup=0",
            "data.shuffle=false",
        ]
        own += ["checkpoint.every=null"] + ["grpo.samples=2"] * (trainer == "grpo")
        if trainer in tiny.RL:
            own.append("rollout.max_new_tokens=4")
            if not any(x.startswith(("reward.", "env.")) for x in more):
                own.append("reward.fn=tests.support.vision:by_image")
        return trainer, [*own, *more]


def by_image(response_ids, images):
    widths = [sum(image.width for image in own) for own in images]
    return [(sum(ids) + width) % 5 - 2 for ids, width in zip(response_ids, widths, strict=True)]


class Slides:
    """Answers each turn with a new image, which depends on the turn's text."""

    def reset(self, seed):
        self.turns = 0
        return noise(seed)

    def step(self, text):
        self.turns += 1
        return ["Next:", noise(len(text), 16, 24)], float(len(text) % 3), self.turns == 2
