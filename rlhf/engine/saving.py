"""Write a trained model's state, and read it back on the same ranks or on any others."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from rlhf.engine import patches
from rlhf.engine.backends import TrainedBackend
from rlhf.engine.fp32_weights import update_copies
from rlhf.engine.memory import full_shape
from rlhf.engine.ranks import Ranks
from rlhf.engine.shards import MOMENTS, PREFIX, TAG, Shards
from rlhf.errors import RLHFError, first_line


class Saver:
    """Every method is collective. Frozen weights are never saved: they are in the base model."""

    def __init__(self, module: nn.Module, backend: TrainedBackend, ranks: Ranks) -> None:
        self._module, self._backend, self._ranks = module, backend, ranks
        self.is_partial = not all(p.requires_grad for p in module.parameters())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """What `weights` yields. A tied parameter appears once, under its first name."""
        tensors = self._trained() | self._stored_buffers()
        return {name: full_shape(tensor) for name, tensor in tensors.items()}

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The master weights, whole, one at a time."""
        for name in self._trained():
            yield name, self._backend.master(name)
        yield from self._stored_buffers().items()

    def save(self, folder: Path) -> None:
        with self._ranks.together():
            for flat in self._backend.flat_masters():
                if flat.numel() and not torch.stack(flat.detach().aminmax()).isfinite().all():
                    raise RLHFError(f"Nothing was saved: the {folder.name} has non-finite weights.")
        entries: dict[str, object] = {"optimized_names": self._backend.optimizer.names}
        if self._backend.ds_engine.zero_optimization_stage():
            # The shards have the master weights, and DeepSpeed would add the model's copy of them.
            stored = self._module.state_dict(prefix=PREFIX, keep_vars=True).items()
            entries["module"] = {name: x for name, x in stored if not isinstance(x, nn.Parameter)}
        with patches.deferred_write_errors(self._backend.ds_engine) as errors:
            self._backend.ds_engine.save_checkpoint(
                str(folder),
                TAG,
                entries,
                save_latest=False,
                exclude_frozen_parameters=self.is_partial,
            )
        with self._ranks.together():
            if errors:
                raise RLHFError(
                    f"Cannot write {folder}: {first_line(errors[0])}. Is the disk full?"
                )

    def load(self, folder: Path, same_layout: bool) -> None:
        """With `same_layout` (ranks, stage and dtype as saved), each rank reads its shard."""
        ranks = self._ranks
        with ranks.together():  # a rank that refused its file later would leave the others waiting
            for file in sorted((folder / TAG).glob("*_states.pt"))[ranks.rank :: ranks.size]:
                patches.read_file(file, mmap=True)
        if same_layout:
            if not patches.load_checkpoint(self._backend.ds_engine, folder, TAG):
                raise RLHFError(f"{folder} holds no DeepSpeed checkpoint.")
            self._backend.copy_masters_to_model()
        else:
            self._convert(Shards(folder))
        self._backend.optimizer.restore_settings()
        update_copies(self._module, self._backend.master)

    @torch.no_grad()
    def _convert(self, shards: Shards) -> None:
        """Load a checkpoint that was sharded in another way.

        DeepSpeed can give a rank its shard of a whole tensor, but only for master weights. So each
        of AdamW's moments is first set as if it were the weights, and then copied out from there.
        """
        backend, device = self._backend, self._ranks.device
        for key in MOMENTS if shards.optimizer_steps else ():
            for flat in backend.flat_masters():
                flat.zero_()
            for name, moment in shards.moments(key):
                backend.set_master(name, moment.to(device))
            for flat in backend.flat_masters():
                backend.optimizer.set_moment(flat, key, flat.detach(), shards.optimizer_steps)
        for name, weight in shards.weights():
            backend.set_master(name, weight.to(device))
            parameter = self._module.get_parameter(name)
            with patches.made_whole(parameter, modifier_rank=0):
                parameter.copy_(weight)
        for name, value in shards.buffers():
            self._module.get_buffer(name).copy_(value)

    def _trained(self) -> dict[str, Tensor]:
        return {name: p for name, p in self._module.named_parameters() if p.requires_grad}

    def _stored_buffers(self) -> dict[str, Tensor]:
        stored = self._module.state_dict()
        return {name: x for name, x in self._module.named_buffers() if name in stored}
