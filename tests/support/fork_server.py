"""What the server that ranks fork from does once, so that each rank need not.

Nothing here may start a thread or make a lock for several processes, as a progress bar does:
the ranks would share it, and some get killed.
"""

import gc
import importlib

import chardet
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import rlhf
from tests.support import preload, tiny  # noqa: F401

for name in (
    "pytest",  # a rank imports the module of its test
    "rlhf.cli.train",
    "plotly.offline",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.gpt2.modeling_gpt2",
    "deepspeed.module_inject.auto_ep_config",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.quantization.config",
):
    importlib.import_module(name)
for trainer in tiny.TRAINERS:  # pydantic and Hydra set themselves up at their first use
    rlhf.load_config(trainer, ["train.steps=2", "output_dir=run"])
get_checkpoint_conversion_mapping("llama")  # compiles the patterns of every architecture
chardet.detect_all(b"{}")
gc.set_threshold(50_000)
gc.collect()
gc.freeze()
