"""Runs that split rows or the sampling policy over ranks, beside the same run on one rank."""

from dataclasses import dataclass

from rlhf.kernels.sizes import CPU_SIZES, GPU_SIZES
from tests.support import tiny
from tests.support.ranks import on_ranks, train

SAMPLING = (*tiny.RL, "distill")


@dataclass(frozen=True)
class Case:
    trainer: str
    stage: int
    sequence: int = 1
    tensor: int = 1
    more: tuple[str, ...] = ()
    family: str = "llama"
    tiles: bool = False

    def job(self, world, folder, is_split):
        more = [f"model.tokenizer={world.model()}", *self.more]
        if self.trainer in tiny.RL:
            more += ["reward.fn=tests.support.tiny:sum_of_ids", "kl.coef=0.1"]
        if is_split:
            more += tiny.ALL_SHARDED if self.stage == 3 else [f"deepspeed=zero{self.stage}"]
            more += [f"deepspeed.sequence_parallel={self.sequence}", "train.micro_batch_size=2"]
            more += [f"rollout.tensor_parallel={self.tensor}"] * (self.trainer in SAMPLING)
            more += ["model.offload_activations=true"] * self.tiles
        return self.trainer, world.settings(self.trainer, folder, *more, family=self.family)


def train_in_small_tiles(jobs):
    for sizes in (CPU_SIZES, GPU_SIZES):
        sizes.tile_tokens, sizes.prefill_tokens = 5, 4
    for job in jobs:
        train(*job)


def differences(cases, ranks, world, folder, launch=on_ranks):
    """For each case, the largest difference of a weight, or "samples" if those differ."""
    split = [x.job(world, folder / f"split-{i}", True) for i, x in enumerate(cases)]
    launch(ranks, train_in_small_tiles, split)
    found, references = {}, {}
    for index, case in enumerate(cases):
        key = (case.trainer, case.more, case.family)
        if key not in references:
            references[key] = folder / f"whole-{index}"
            train(*case.job(world, references[key], False))
        found[case] = difference(folder / f"split-{index}", references[key])
    return found


def difference(run, reference):
    if _responses(run) != _responses(reference):
        return "samples"
    found, expected = (tiny.weights_of(x / "hf") for x in (run, reference))
    assert expected and found.keys() == expected.keys()
    return max((found[name] - x).abs().max().item() for name, x in expected.items())


def _responses(run):
    files = run.glob("samples.jsonl")
    return [(x["prompt"], x["response"]) for file in files for x in tiny.read_rows(file)]
