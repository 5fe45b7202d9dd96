"""Run one model over whole batches, split over the ranks and into micro-batches."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlhf.batch import Batch, PrefixTree, Sequences, join_rows
from rlhf.engine import patches
from rlhf.engine.backends import Backend, TrainedBackend
from rlhf.engine.fp32_weights import update_copies
from rlhf.engine.groups import Group, group_of
from rlhf.engine.ranks import Ranks
from rlhf.engine.recovery import MemoryBudget, retry_when_out_of_memory
from rlhf.engine.saving import Saver
from rlhf.engine.split import Limits, MicroBatch, split
from rlhf.errors import RLHFError
from rlhf.metrics import LossOutput, LossStats
from rlhf.precision.overflow import remedy, watching
from rlhf.precision.scaling import LossScale


class Model(Protocol):
    module: Any  # a model of transformers

    @property
    def installed(self) -> Any:
        """What `calibrate` has done: a `rlhf.models.install.setup.Installed`."""

    def calibrate(self) -> None:
        """Check and switch on the fast paths. The engine calls this once, as it is made.

        It needs forward passes, so it can't run until the weights are sharded and on the device.
        """


M = TypeVar("M", bound=Model)
BatchT = TypeVar("BatchT", bound=Batch)
_T = TypeVar("_T")
# Takes a model and a micro-batch, which is what the batch's `to` returns.
Loss = Callable[[M, Any], LossOutput]


class Engine(Generic[M]):
    """Splits a batch over the ranks and into micro-batches, runs the model, and joins the results.

    A method that takes a batch is collective: all ranks call it with the same batch, and get the
    same result.

    Attributes:
        group: The ranks that share each micro-batch. Each of them computes all its results and its
            whole loss, but only a part of its gradient.
    """

    def __init__(
        self, name: str, model: M, backend: Backend, ranks: Ranks, budget: MemoryBudget
    ) -> None:
        self.name, self.model, self.ranks, self.budget = name, model, ranks, budget
        self.dtype = next(model.module.parameters()).dtype
        self.version = 0  # optimizer steps that have changed the weights
        self.step_number = 0  # of the run, for error messages
        self.is_sharded = any(map(patches.is_sharded, model.module.parameters()))
        self.group: Group = group_of(ranks, 1)
        self._backend = backend
        self._rollout_weights: dict[torch.nn.Parameter, Tensor] = {}  # see `gathered`

        def calibrate() -> Tensor:
            model.calibrate()
            return torch.zeros(())

        with torch.no_grad():
            self.run_pass(calibrate)
        # Each rank has checked packing for itself, but all have to split a batch in the same way.
        self.splits_packed = all(ranks.gather(model.installed.why_padded is None))
        self._width: int = model.module.config.get_text_config().hidden_size

    def run_pass(self, forward: Callable[[], Tensor]) -> Tensor:
        """Call `forward` as one pass. Inputs may differ by rank, but the modules used may not."""
        return self._backend.run_pass(forward)

    @torch.no_grad()
    def infer(
        self, batch: BatchT, forward: Callable[[M, BatchT], Tensor], as_in_training: bool = False
    ) -> Tensor:
        """Returns [B, ...] on the CPU: the result of `forward` for each row.

        Args:
            as_in_training: Use the micro-batches of training, so that the results round as they
                do there. Otherwise the passes may be larger.

        Raises:
            RLHFError: If a result is not finite. The message says where it overflowed.
        """

        def attempt() -> list[tuple[Sequence[int], Tensor]]:
            parts = []
            for micro, part in self._micro_batches(batch, as_in_training):
                result = self._backend.run_pass(partial(forward, self.model, part))
                if self._reports(micro):
                    parts.append((micro.rows, result))
            return [(rows, result.cpu()) for rows, result in parts]

        own = self._within_memory(attempt, batch, as_in_training)
        results = join_rows(self.ranks.concatenate(own))
        is_finite = results.isfinite().reshape(len(results), -1).all(1)
        self._require_finite(is_finite.tolist(), batch, forward)
        return results

    @torch.no_grad()
    def infer_tokens(
        self,
        sequences: Sequences,
        forward: Callable[[M, Sequences], Tensor],
        minibatches: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        """Like `infer`, but returns [N]: one number per response token.

        Args:
            forward: Gives the padded numbers [B, R] of a micro-batch.
            minibatches: Lists of row indices. Each is split into micro-batches by itself, as it
                would be in training, and so rounds as it does there. A row that is in none gets
                zeros. Without them, the passes may be larger.
        """
        as_in_training = minibatches is not None

        def attempt() -> Tensor:
            parts = []
            for rows in minibatches or [range(len(sequences))]:
                for micro in self._split(sequences.tree(self.splits_packed, rows), as_in_training):
                    part = self._part(sequences, micro)
                    padded = self._backend.run_pass(partial(forward, self.model, part))
                    if self._reports(micro):
                        parts.append((micro.rows, padded))
            # Waiting for the results only after the last pass keeps a GPU busy.
            own = torch.zeros(sequences.count)  # other ranks' rows stay 0
            for chosen, padded in parts:
                for row, numbers in zip(chosen, padded.cpu(), strict=True):
                    target = own[sequences.response_slices[row]]
                    target.copy_(numbers[: len(target)])
            return own

        results = self.ranks.sum_(self._within_memory(attempt, sequences, as_in_training))
        self.require_finite_tokens(results, sequences, forward)
        return results

    @torch.no_grad()
    def evaluate(self, batch: Batch, loss: Loss[M]) -> LossStats:
        """The loss and its statistics over the whole batch, without gradients."""

        def attempt() -> LossStats:
            passes = self._micro_batches(batch, as_in_training=False)
            return LossStats.merge(self._forward(*one, loss)[1] for one in passes).cpu()

        own = self._within_memory(attempt, batch, as_in_training=False)
        stats = LossStats.merge(self.ranks.gather(own))
        if stats.first_error:
            raise RLHFError(stats.first_error)
        return stats

    def require_finite_tokens(
        self, numbers: Tensor, sequences: Sequences, forward: Callable[[M, Sequences], Tensor]
    ) -> None:
        """Raise if any of `numbers` [N] isn't finite. `forward` is rerun to find the cause."""
        finite = np.isfinite(numbers.numpy())
        if not finite.all():
            self._require_finite(
                [finite[x].all() for x in sequences.response_slices], sequences, forward
            )

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """A context in which every rank has all the weights, and may run passes by itself.

        While the budget keeps CUDA graphs, the weights are at the same addresses each time.
        """
        sharded = list(filter(patches.is_sharded, self.model.module.parameters()))
        if self.budget.kept_cache_tokens:
            patches.gather_into(self._rollout_weights, sharded)
        with self._backend.gathered():
            yield
            self._keep_addresses(sharded)

    @contextmanager
    def resharded(self, cuts: Mapping[Tensor, Callable[[Tensor], Tensor]]) -> Iterator[None]:
        """Like `gathered`, but a weight in `cuts` has only what its function cuts from the whole.

        The weights are gathered one at a time, so no rank ever holds them all.
        """
        parameters = [
            x for x in self.model.module.parameters() if x in cuts or patches.is_sharded(x)
        ]
        with ExitStack() as stack:
            if self.is_sharded:
                stack.enter_context(patches.without_hooks(self._backend.ds_engine))
            for parameter in parameters:
                with patches.made_whole(parameter):
                    part = cuts[parameter](parameter.data) if parameter in cuts else parameter.data
                    kept = self._rollout_weights.pop(parameter, None)
                    part = (part.new_empty(part.shape) if kept is None else kept).copy_(part)
                stack.callback(setattr, parameter, "data", parameter.data)
                parameter.data = part
            yield
            self._keep_addresses(parameters)

    def close(self) -> None:
        self.budget.release_kept()
        self._backend.close()

    def _keep_addresses(self, parameters: list[torch.nn.Parameter]) -> None:
        """Only as a rollout ends, since the first may move the weights."""
        if self.budget.kept_cache_tokens:
            self.budget.releases.add(self._rollout_weights.clear)
            self._rollout_weights.update((x, x.data) for x in parameters)

    @torch.no_grad()
    def _require_finite(
        self, is_finite: Sequence[Any], batch: BatchT, forward: Callable[[M, BatchT], Tensor]
    ) -> None:
        def attempt(part: BatchT) -> Tensor:
            return self._backend.run_pass(partial(forward, self.model, part))

        if rows := [row for row, finite in enumerate(is_finite) if not finite]:
            raise RLHFError(self._find_overflow(batch[rows], attempt))

    def _within_memory(self, attempt: Callable[[], _T], batch: Batch, as_in_training: bool) -> _T:
        if self.is_sharded or self.group.size > 1:  # a rank that retried would hang the rest
            return attempt()

        def lower() -> str:
            if self.budget.inference_tokens and not as_in_training:
                return self.budget.give_up_extras()
            return self.budget.halve_micro_batches(batch.sizes, self.ranks.size)

        return retry_when_out_of_memory(attempt, lower, self.ranks)

    def _split(
        self, tree: PrefixTree, as_in_training: bool, rows: int | None = None
    ) -> list[MicroBatch]:
        """This rank's passes, with at most `rows` rows each if that is given."""
        tokens = self.budget.micro_batch_tokens
        if not as_in_training:
            tokens = self.budget.inference_tokens or tokens
        rows = rows or self.budget.micro_batch_size
        limits = Limits(rows, tokens, self.budget.tree_tokens, is_padded=not self.splits_packed)
        group = self.group
        return split(tree, limits.for_ranks(group.size), group.index, group.count, self._width)

    def _reports(self, micro: MicroBatch) -> bool:
        return not micro.is_filler and self.group.rank == 0

    def _micro_batches(
        self, batch: Batch, as_in_training: bool = True, rows: int | None = None
    ) -> Iterator[tuple[MicroBatch, Any]]:
        for micro in self._split(batch.tree(self.splits_packed), as_in_training, rows):
            yield micro, self._part(batch, micro)

    def _part(self, batch: Batch, micro: MicroBatch) -> Any:
        """The micro-batch on the device. A filler needn't compute a long prompt."""
        part = batch[micro.rows].to(self.ranks.device)
        sequences = given = part if isinstance(part, Sequences) else part.sequences
        if micro.is_filler and self.splits_packed:
            sequences = sequences.without_prompts()
        if self.group.size > 1:
            sequences = replace(sequences, group=self.group)
        if sequences is given:
            return part
        return sequences if part is given else replace(part, sequences=sequences)

    def _forward(self, micro: MicroBatch, part: Any, loss: Loss[M]) -> tuple[Tensor, LossStats]:
        """The loss of one micro-batch, and its statistics, which are empty for a filler."""
        stats = LossStats()

        def forward() -> Tensor:
            nonlocal stats
            output = loss(self.model, part)
            if self._reports(micro):
                stats = output.stats(part.count)
            return output.loss

        return self._backend.run_pass(forward), stats

    def _find_overflow(self, batch: Batch, attempt: Callable[[Any], Tensor]) -> str:
        """Run one row at a time under hooks, and say where non-finite numbers first appear."""
        found: list[tuple[int, int, str | None]] = []
        for micro, part in self._micro_batches(batch, rows=1):
            with watching(self.model.module) as watch:
                finite = attempt(part).isfinite().all()
            if not micro.is_filler and (watch.first or not finite):
                found.append((micro.rows[0], self.ranks.rank, watch.first))
        # Several ranks may have run a row, and only some of them have seen the layer.
        by_row = sorted(self.ranks.concatenate(found), key=lambda item: (item[0], not item[2]))
        found = [next(findings) for _, findings in groupby(by_row, key=lambda item: item[0])]
        origins = [batch.origins[row] for row, _, _ in found] or batch.origins
        rows = "; ".join(origins[:5])
        if len(origins) > 5:
            rows += f"; and {len(origins) - 5} more"
        where = "though no single row does so when run alone"
        if found:
            _, rank, overflow = found[0]
            where = f"first on rank {rank} {overflow or 'in its loss'}"
        return (
            f"At step {self.step_number} the {self.name} produced non-finite numbers, {where}.\n"
            f"Data rows: {rows}.\n{remedy(self.dtype)}"
        )


@dataclass(frozen=True)
class Accumulated:
    """What the forward and backward passes over a batch found, on one rank or merged over all."""

    stats: LossStats
    loss_is_finite: bool
    gradient_is_finite: bool


class TrainedEngine(Engine[M]):
    """A model with its optimizer. Trainers don't call these methods: `Updater` does."""

    _backend: TrainedBackend

    def __init__(
        self,
        name: str,
        model: M,
        backend: TrainedBackend,
        ranks: Ranks,
        budget: MemoryBudget,
        loss_scale: LossScale | None,
    ) -> None:
        super().__init__(name, model, backend, ranks, budget)
        self.loss_scale, self.saver = loss_scale, Saver(model.module, backend, ranks)
        # Record each gradient's norm as the backward pass produces it. DeepSpeed looks for an
        # overflow only inside its step, when another model may already have taken its own.
        self._norms: list[Tensor] = []
        for parameter in model.module.parameters():
            if parameter.requires_grad:
                parameter.register_hook(partial(_record_norm, self._norms))

    @property
    def passes_communicate(self) -> bool:
        return self._backend.passes_communicate or self.group.size > 1

    def set_lr(self, step: int, total: int) -> float:
        return self._backend.optimizer.set_lr(step, total)

    def accumulate(self, batch: Batch, loss: Loss[M]) -> Accumulated:
        """Add this rank's part of the gradient of the batch's mean loss."""
        losses, parts, count = [], [], batch.count
        for micro, part in self._micro_batches(batch):
            mean_loss, stats = self._forward(micro, part, loss)
            self._backward(mean_loss, 0 if micro.is_filler else part.count / count)
            losses.append(mean_loss.detach())
            parts.append(stats)
        totals = [torch.stack(x).square().sum() for x in (losses, self._norms)]
        self._norms.clear()
        return Accumulated(LossStats.merge(parts).cpu(), *torch.stack(totals).isfinite().tolist())

    def discard_gradients(self) -> None:
        """Forget what `accumulate` has added, even if it was interrupted."""
        self._norms.clear()
        self._backend.discard_gradients()

    def step(self, apply: bool) -> float:
        """Apply or drop the gradients. Returns their norm, which is finite if they were applied."""
        norm = self._backend.step(apply)
        if math.isfinite(norm):
            self.version += 1
            update_copies(self.model.module, self._backend.master)
        return norm

    def explain_overflow(self, batch: Batch, loss: Loss[M]) -> str:
        """Repeat the passes one row at a time, and say where they stop being finite."""

        def attempt(part: Any) -> Tensor:
            mean_loss, _ = self._forward(MicroBatch([]), part, loss)
            self._backward(mean_loss, part.count / batch.count)
            return mean_loss

        cause = self._find_overflow(batch, attempt)
        self._norms.clear()
        self.step(apply=False)
        return cause

    def state_dict(self) -> dict[str, Any]:
        scale = asdict(self.loss_scale) if self.loss_scale else None
        return {"loss_scale": scale, "version": self.version}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.version = state["version"]
        if self.loss_scale and state["loss_scale"]:
            self.loss_scale = LossScale(**state["loss_scale"])

    def _backward(self, loss: Tensor, share: float) -> None:
        # The shares of all ranks' micro-batches add up to 1, so their gradients should be summed.
        # The backends average over ranks, which the factor `ranks.size` undoes.
        scale = self.loss_scale.value if self.loss_scale else 1.0
        self._backend.backward(loss * (share * self.ranks.size), scale)


def _record_norm(norms: list[Tensor], gradient: Tensor) -> None:
    norms.append(torch.linalg.vector_norm(gradient, dtype=torch.float32))
