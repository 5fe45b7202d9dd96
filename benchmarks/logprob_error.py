"""Mean error of token log-probs against fp32 arithmetic on the same rounded weights.

    python benchmarks/logprob_error.py PAIRS.jsonl

It reads the prompt and chosen response of the first 24 rows, and measures as `rlhf doctor` does.
"""

import itertools
import json
import sys
from pathlib import Path

import torch

from rlhf.doctor.numerics import logprob_errors, tokenize
from rlhf.models.loading.source import find_model, set_verbosity

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m")


def main(pairs: str) -> None:
    set_verbosity(False)
    rows = map(json.loads, Path(pairs).read_text().splitlines()[:24])
    texts = [row["prompt"] + row["chosen"] for row in rows]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print("| Model | dtype | Stock | fp32 logits | and residual | and attention | By default |")
    print("|---|---|---|---|---|---|---|")
    for dtype, model in itertools.product(("bf16", "fp16"), MODELS):
        source = find_model("model", model, trust_remote_code=False)
        errors = logprob_errors(source, tokenize(source, texts), dtype, device)
        columns = ("stock", "fp32_logits", "fp32_residual", "fp32_attention", "default")
        figures = " | ".join(f"{getattr(errors, name):.3g}" for name in columns)
        print(f"| {model.partition('/')[2]} | {dtype} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
