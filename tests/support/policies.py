"""Models in our wrappers, without an engine."""

import copy
from dataclasses import replace

import torch

from rlhf.batch import Sequences
from rlhf.models.install.options import BodyOptions
from rlhf.models.policy import Policy


def answered(prompts, responses, num_candidates=None):
    """Each prompt followed by its response, as `Sequences`."""
    pairs = list(zip(prompts, responses, strict=True))
    masks = [[False] * len(prompt) + [True] * len(response) for prompt, response in pairs]
    rows = Sequences.of([[*prompt, *response] for prompt, response in pairs], masks)
    return (
        rows
        if num_candidates is None
        else replace(rows, num_candidates=torch.tensor(num_candidates))
    )


PROMPTS = [[5, 6], [5, 6, 7, 8, 9, 10, 11], [12], [5, 6]]
ROWS = answered(PROMPTS, [[9, 8, 7, 6, 5, 0], [4], [3, 3, 0], [9, 8, 20]])


def wrap(model, temperature=1.0, dtype=torch.float32, **options):
    module = copy.deepcopy(model)
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    policy = Policy(module, BodyOptions(torch.device("cpu"), **options), temperature)
    with torch.no_grad():
        policy.calibrate()
    return policy


def stock_logprobs(model, rows, temperature=1.0):
    """[N, V] from the stock model, a row at a time."""
    logits = torch.cat([model(torch.tensor([ids])).logits[0] for ids in rows.tolist()])
    return (logits[rows.predictors] / temperature).log_softmax(-1)
