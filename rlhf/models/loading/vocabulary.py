"""Tokens that a model has not learnt: give them embeddings, and train only their rows.

When LoRA or `model.top_layers` freezes the embeddings, a new token could never be learnt. Nor could
an untrained one, such as the end of a turn in many base models, whose row equals those of unused
tokens. Their rows become a small parameter, `token_rows`, which stands in for the frozen rows.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine.fp32_weights import substituted
from rlhf.engine.memory import full_shape
from rlhf.models.weights import gathered

TOKEN_ROWS = "token_rows"  # the parameter's name, in the embedding and in the language head

# A trained row is far from all others, and about as long as they are.
_SAME_ROW = 0.05  # the distance between two rows, as a share of their length
_EMPTY_ROW = 0.01  # a row's length, as a share of the median length


@torch.no_grad()
def grow_embeddings(module: Any, vocab_size: int) -> None:
    """Give `module` embeddings for `vocab_size` tokens. A new row is the mean of the old ones.

    So a new token starts with the mean logit, and the other tokens' probabilities hardly change.
    """
    if vocab_size <= module.config.get_text_config().vocab_size:
        return
    old_shapes = {name: full_shape(x) for name, x in module.named_parameters()}
    with torch.random.fork_rng(devices=[]):  # the random rows are overwritten below
        module.resize_token_embeddings(vocab_size, mean_resizing=False)
    for name, parameter in module.named_parameters():
        if name in old_shapes and full_shape(parameter) != old_shapes[name]:
            old_rows = old_shapes[name][0]
            with gathered(parameter):
                sums = (rows.double().sum(0) for rows in parameter[:old_rows].split(4096))
                parameter[old_rows:] = sum(sums) / old_rows


@torch.no_grad()
def untrained_tokens(module: Any, candidates: Iterable[int]) -> list[int]:
    """The `candidates` whose input or output embedding is empty, or the same as another token's."""
    ids = torch.tensor(sorted(candidates), dtype=torch.long)
    is_untrained = torch.zeros(len(ids), dtype=torch.bool)
    layers = token_layers(module)
    # The padding row is empty by design.
    padding = getattr(layers[0], "padding_idx", None)
    may_be_empty = ids == (-1 if padding is None else padding)
    for weight in dict.fromkeys(layer.weight for layer in layers) if len(ids) else ():
        with gathered(weight):
            is_empty, has_twin = _inspect_rows(weight, ids.to(weight.device))
        is_untrained |= torch.where(is_empty.cpu(), ~may_be_empty, has_twin.cpu())
    return ids[is_untrained].tolist()


def token_layers(module: Any) -> list[Any]:
    """The layers that have a row for each token: the embedding, and any language head."""
    layers = [module.get_input_embeddings(), module.get_output_embeddings()]
    return [layer for layer in layers if layer is not None]


@torch.no_grad()
def train_token_rows(module: Any, tokens: Sequence[int]) -> None:
    """Make these tokens' rows trainable, in the frozen embedding and language head."""
    ids = torch.tensor(tokens, device="cpu")
    rows_by_weight: dict[Tensor, nn.Parameter] = {}  # tied layers share their rows too
    for layer in token_layers(module):
        if layer.weight not in rows_by_weight:
            with gathered(layer.weight):
                rows = layer.weight[ids.to(layer.weight.device)].float().cpu()
            rows_by_weight[layer.weight] = nn.Parameter(rows)
        layer.register_parameter(TOKEN_ROWS, rows_by_weight[layer.weight])
        layer.register_buffer("token_ids", ids.clone(), persistent=False)
        layer.is_adapted = True
    embedding = module.get_input_embeddings()
    embedding.forward = partial(_embed, embedding, embedding.forward)


def _embed(embedding: Any, forward: Callable[[Tensor], Tensor], input_ids: Tensor) -> Tensor:
    """Look each id up in both tables with the model's own code, which may scale the rows."""
    frozen = forward(input_ids)
    if not embedding.is_adapted:
        return frozen
    ids = embedding.token_ids  # sorted
    slots = torch.searchsorted(ids, input_ids.contiguous()).clamp(max=len(ids) - 1)
    with substituted(embedding, weight=embedding.token_rows, padding_idx=None):
        trained = forward(slots)
    return torch.where((ids[slots] == input_ids)[..., None], trained, frozen)


def _inspect_rows(weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each of `ids` [K]: whether its row of `weight` [V, H] is empty, and has a near twin."""
    rows = weight[ids].float()
    lengths, twins = [], torch.zeros_like(ids)
    for chunk in weight.split(4096):
        lengths.append(chunk.float().norm(dim=1))
        distances = torch.cdist(rows, chunk.float())
        twins += (distances <= _SAME_ROW * rows.norm(dim=1, keepdim=True)).sum(1)
    is_empty = rows.norm(dim=1) < _EMPTY_ROW * torch.cat(lengths).median()
    return is_empty, twins > 1  # each row also matches itself
