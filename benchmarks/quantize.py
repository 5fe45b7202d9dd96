"""What `model.quantize=nf4` saves and costs, on the SFT demo's data.

    python -m benchmarks.quantize [MODEL]

It prints the bytes of the quantized layers. Then it trains LoRA for 10 steps in bf16, and prints
the held-out loss that the run logs beside that of its merged export.
"""

import sys
import tempfile

import torch

import rlhf
from rlhf.models.loading.source import find_model, set_verbosity
from rlhf.models.nf4 import QuantizedLinear
from rlhf.models.tuning.quantize import layers_to_quantize

DATA = ["data.train=demo:sft.train.jsonl", "data.eval=demo:sft.eval.jsonl"]


def print_bytes(model: str) -> None:
    source = find_model("MODEL", model, trust_remote_code=False)
    module = source.load(source.language_model_class, torch.bfloat16).requires_grad_(False)
    before = sum(x.nbytes for x in module.parameters())
    for name in layers_to_quantize(module):
        layer = QuantizedLinear(module.get_submodule(name), torch.bfloat16, torch.device("cpu"))
        module.set_submodule(name, layer)
    after = sum(x.nbytes for x in module.parameters())
    layers = [x for x in module.modules() if isinstance(x, QuantizedLinear)]
    held = sum(x.nbytes for layer in layers for x in layer.parameters())
    in_bf16 = held + before - after
    print(f"{len(layers)} layers: {in_bf16 / 1e6:.1f} MB in bf16, {held / 1e6:.1f} MB in NF4")
    print(f"The whole model: {before / 1e6:.1f} MB, and {after / 1e6:.1f} MB")


def train(*settings: str) -> rlhf.RunResult:
    common = [*DATA, "precision=bf16", "train.batch_size=8", "lora.rank=8", "checkpoint.every=null"]
    return rlhf.SFTTrainer(rlhf.load_config("sft", [*common, *settings])).fit()


def main(model: str = "HuggingFaceTB/SmolLM2-135M") -> None:
    set_verbosity(False)
    print_bytes(model)
    with tempfile.TemporaryDirectory() as folder:
        more = ["model.quantize=nf4", "train.steps=10", "optimizer.lr=5e-4"]
        run = train(f"model.path={model}", f"output_dir={folder}/nf4", *more)
        unchanged = ["train.steps=1", "optimizer.lr=0", "lora.export=adapter"]
        merged = train(f"model.path={run.export_dir}", f"output_dir={folder}/merged", *unchanged)
    losses = run.metrics["eval/loss"], merged.metrics["eval/loss"]
    print("Held-out loss: {:.3f} on the 4-bit base, and {:.3f} merged".format(*losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
