"""Run the model on a batch of requests: a prefill pass, or a few decode steps."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlhf.engine.groups import Group
from rlhf.images.table import is_image
from rlhf.kernels.logits import Drawn
from rlhf.models.packing import AttentionLayout, run_layout
from rlhf.models.policy import Policy
from rlhf.precision.dtypes import to_device
from rlhf.sampler.active import ActiveRequest
from rlhf.sampler.cache import SCRATCH_BLOCK, SCRATCH_SLOT, PagedCache, StateAt
from rlhf.sampler.graphs import DecodeFn, Graphs
from rlhf.sampler.interface import RunPass, run_directly
from rlhf.sampler.layouts import DecodeLayout, PrefillLayout, PrefillRow, in_chunks
from rlhf.sampler.params import SamplingParams


class DecodeState(NamedTuple):
    """The tensors that a decode step reads and updates in place, for B rows and up to S steps."""

    tokens: Tensor  # [B] the newest token, which is not in the cache yet
    positions: Tensor  # [B] its position
    # [3, B] in one upload: the position at which a row stays once it has reached its token limit,
    # what images add to a position in the rotary embedding, and the slot of its recurrent states.
    constants: Tensor
    block_tables: Tensor  # [B, W]
    uniforms: Tensor  # [S, B]
    drawn: Tensor  # [S, B, 3] the results, as `Drawn.stacked` gives them
    step_index: Tensor  # [1] which of the S steps comes next


class _Chunk:
    """Decode steps that the device has been given, and whose tokens the requests don't have yet."""

    def __init__(self, requests: list[ActiveRequest], state: DecodeState, steps: int) -> None:
        self.requests, self.steps, self._tokens = requests, steps, state.tokens
        self._drawn = state.drawn[:steps].to("cpu", non_blocking=True, copy=True)
        self._copied = torch.cuda.current_stream().record_event() if state.drawn.is_cuda else None

    def last_tokens(self, requests: list[ActiveRequest], rows: int) -> Tensor:
        """[rows] on the device: the last that it draws for each of these requests, and padding."""
        if requests == self.requests:
            return self._tokens
        row_of = {request: row for row, request in enumerate(self.requests)}
        index = torch.tensor([row_of[x] for x in requests] + [0] * (rows - len(requests)))
        return self._tokens[to_device(index, self._tokens.device)]

    def finish(self) -> None:
        """Wait for these steps, and for no later ones, and give the requests their tokens."""
        if self._copied is not None:
            self._copied.synchronize()
        drawn = self._drawn[:, : len(self.requests)].permute(1, 2, 0).tolist()
        for request, tokens in zip(self.requests, drawn, strict=True):
            if request.blocks:  # one that was preempted meanwhile will draw its tokens again
                request.extend(tokens)


class ModelRunner:
    """Owns the KV cache and the graphs. `prefill` and `decode` append new tokens to requests."""

    def __init__(
        self,
        policy: Policy,
        params: SamplingParams,
        graphs: Graphs,
        run_pass: RunPass = run_directly,
        group: Group | None = None,
    ) -> None:
        """`group` is the ranks that the policy is split over, if it is."""
        self.policy, self.params, self.graphs, self._run_pass = policy, params, graphs, run_pass
        self._backend = backend = policy.body.backend
        self.cache = PagedCache(backend.sizes.block_size, 1)
        self._group = group
        self._decode_steps = backend.sizes.decode_steps
        self._has_states = bool(policy.body.installed.state_bytes_per_row)
        self._stop_ids = to_device(torch.tensor(params.stop_ids, dtype=torch.long), backend.device)
        # By B, W and the temperature, which a graph holds as a constant.
        self._recorded: dict[tuple[int, int, float], tuple[DecodeState, DecodeFn]] = {}
        self._captured_with: list[int | None] = []  # see `begin_rollout`
        self._keeps_graphs = False  # for later rollouts
        self._in_flight: _Chunk | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the requests have all the tokens that were drawn for them."""
        return self._in_flight is None

    def prefill(self, requests: list[ActiveRequest]) -> int:
        """Cache all the requests' tokens, and draw the next. Returns how many it had to compute."""
        assert self.is_settled
        # Sorting makes neighbours of prompts that start alike, and their common start is then
        # computed only once.
        requests = sorted(requests, key=lambda x: x.all_ids().tobytes())
        whole, tokens = list(map(_prefill_row, requests)), 0
        for rows in in_chunks(whole, self._backend.sizes.prefill_tokens):
            layout = PrefillLayout(self.cache, list(rows.values()), self._backend)
            uniforms = torch.from_numpy(np.concatenate([requests[x].uniforms(1) for x in rows]))
            ids, inputs = [whole[x].ids for x in rows], {}
            if any(is_image(x).any() for x in ids):
                inputs = self.policy.body.image_inputs(ids, layout.computed(ids)[None], layout)
            logits = self._run_pass(partial(self._logits, layout, layout.last_tokens, **inputs))
            drawn = self._draw(logits, to_device(uniforms, self._backend.device)).stacked()
            for (index, row), token in zip(rows.items(), drawn[..., None].tolist(), strict=True):
                if len(row.ids) == len(whole[index].ids):
                    requests[index].extend(token)
            tokens += len(layout.ids)
        return tokens

    def decode(self, requests: list[ActiveRequest]) -> int:
        """Draw at most `decode_steps` tokens for each request. Returns the steps that it launched.

        The host waits once. A request that stops on the way is decoded further, and those tokens
        are dropped. With graphs, the steps come in two chunks, and the second is left in flight:
        the device runs it while the host deals with the first. Until `settle`, each further call
        adds one chunk, and must have no request that the last one lacked.
        """
        steps = self._launch(requests) if self.is_settled else 0
        if self._runs_ahead and (earlier := self._in_flight):
            if unfinished := [x for x in requests if x.length + earlier.steps < x.max_length]:
                steps += self._launch(unfinished)
            else:
                self._in_flight = None
            earlier.finish()
        if not self._runs_ahead:  # also if a capture has just failed
            self.settle()
        return steps

    def settle(self) -> None:
        """Wait for the steps that are in flight, and give the requests their tokens."""
        chunk, self._in_flight = self._in_flight, None
        if chunk:
            chunk.finish()

    def begin_rollout(self) -> None:
        """Empty the cache. Earlier graphs stay, unless weights have moved or compiling began."""
        self.cache.clear()
        self._keeps_graphs = True
        module = self.policy.module
        addresses = [x.data_ptr() for x in (*module.parameters(), *module.buffers())]
        now = [*addresses, self._backend.formulas.compiles_from]
        if now != self._captured_with:
            self._recorded.clear()
        self._captured_with = now

    def grow_cache(self, total_blocks: int) -> None:
        if total_blocks > self.cache.total_blocks:
            self._recorded.clear()  # the cache's tensors move
            self.cache.grow_to(total_blocks)

    def grow_states(self, total_slots: int) -> None:
        if total_slots > self.cache.states.total_slots:
            self._recorded.clear()
            self.cache.states.grow_to(total_slots)

    def release(self) -> None:
        """Give the memory of the cache and the graphs back. Call it only between samplers."""
        self._recorded.clear()
        if self._group:
            self.graphs.destroy()
        self._keeps_graphs = False
        self.cache = PagedCache(self.cache.block_size, 1)

    @property
    def _runs_ahead(self) -> bool:
        """Without graphs, launching the kernels keeps the host as busy as the device."""
        return self.graphs.enabled and self._decode_steps > 1

    def _launch(self, requests: list[ActiveRequest]) -> int:
        """Put a chunk in flight, after the one that is there. Returns its steps."""
        if self.graphs.enabled:
            state, step = self._graph_for(requests)
        else:
            width = max(len(request.blocks) for request in requests)
            state = self._on_device(self._inputs(requests, len(requests), width))
            step = partial(self._decode_step, state)
        ahead = self._in_flight.steps if self._in_flight else 0
        steps = min(len(state.drawn), max(x.max_length - x.length for x in requests) - ahead)
        for request in requests:
            request.drawn_length = request.length + ahead + steps
        # Inference mode makes each operation cheaper. ZeRO-3 can't gather weights inside it.
        is_plain = not self._backend.has_graphs and self._run_pass is run_directly
        with torch.inference_mode() if is_plain else nullcontext():
            for _ in range(steps):
                step()
        self._in_flight = _Chunk(requests, state, steps)
        return steps

    def _graph_for(self, requests: list[ActiveRequest]) -> tuple[DecodeState, DecodeFn]:
        """A graph has fixed shapes. Rounding them up keeps the graphs few."""
        longest = max(request.max_length for request in requests)
        width = _next_power_of_two(-(-longest // self.cache.block_size))
        rows = graph_rows(len(requests), self._keeps_graphs)
        inputs = self._inputs(requests, rows, width)
        key = (rows, width, self.policy.temperature)
        if key not in self._recorded:
            # Recording takes trial steps, which must not advance any request's states.
            state = self._on_device(inputs)
            slots = state.constants[2].clone()
            state.constants[2].fill_(SCRATCH_SLOT)
            step = self.graphs.record(partial(self._decode_step, state), list(state))
            state.constants[2].copy_(slots)
            self._recorded[key] = state, step
        else:
            for tensor, value in zip(self._recorded[key][0], inputs, strict=True):
                # A copy from memory that isn't pinned may wait for the steps that are in flight.
                is_upload = tensor.is_cuda and value.is_cpu
                tensor.copy_(value.pin_memory() if is_upload else value, non_blocking=True)
        return self._recorded[key]

    def _inputs(self, requests: list[ActiveRequest], rows: int, width: int) -> DecodeState:
        """On the host, but for tokens that are in flight.

        Rows beyond the requests are padding, and stay in the scratch block and slot.
        """
        steps = self._decode_steps // 2 if self._runs_ahead else self._decode_steps
        ahead = self._in_flight.steps if self._in_flight else 0
        tokens, positions = np.zeros((2, rows), dtype=np.int64)
        constants = np.array([[0], [0], [SCRATCH_SLOT]], dtype=np.int64).repeat(rows, 1)
        block_tables = np.full((rows, width), SCRATCH_BLOCK, dtype=np.int64)
        uniforms = np.zeros((steps, rows), dtype=np.float32)
        for row, request in enumerate(requests):
            tokens[row], positions[row] = request.new_ids[-1], request.length + ahead - 1
            constants[:, row] = request.max_length - 1, request.position_shift, request.slot
            block_tables[row, : len(request.blocks)] = request.blocks
            uniforms[:, row] = request.uniforms(ahead + steps)[ahead:]
        drawn = np.zeros((steps, rows, 3), dtype=np.float32)
        step_index = np.zeros(1, dtype=np.int64)
        by_row = (tokens, positions, constants, block_tables)
        state = DecodeState(*map(torch.from_numpy, (*by_row, uniforms, drawn, step_index)))
        if self._in_flight:
            return state._replace(tokens=self._in_flight.last_tokens(requests, rows))
        return state

    def _on_device(self, state: DecodeState) -> DecodeState:
        return DecodeState(*(to_device(x, self._backend.device) for x in state))

    def _decode_step(self, state: DecodeState) -> None:
        (last_positions, shifts, slots), has_ended = state.constants, None
        if self._has_states:
            # A state can't be rolled back, so a row that has ended goes on in the scratch slot.
            # It keeps its stop token, by which the next chunk knows it too.
            has_ended = (state.tokens[:, None] == self._stop_ids).any(1)
            has_ended |= state.positions == last_positions
            slots = slots.masked_fill(has_ended, SCRATCH_SLOT)
            self.cache.states.clear_scratch()  # so that a graph's trial steps all come out alike
        inputs = (state.tokens, state.positions, state.block_tables, slots)
        layout = DecodeLayout(self.cache, *inputs, self._backend)
        vision, shifted = self.policy.body.vision, {}
        if vision and vision.has_grid_positions:
            shifted["position_ids"] = (state.positions + shifts)[None]
        logits = self._run_pass(partial(self._logits, layout, slice(None), **shifted))
        drawn = self._draw(logits, state.uniforms.index_select(0, state.step_index)[0])
        state.drawn.index_copy_(0, state.step_index, drawn.stacked()[None])
        tokens = drawn.tokens if has_ended is None else state.tokens.where(has_ended, drawn.tokens)
        state.tokens.copy_(tokens)
        state.positions.add_(1).clamp_(max=last_positions)
        state.step_index.add_(1)

    def _draw(self, logits: Tensor, uniforms: Tensor) -> Drawn:
        drawn = self.policy.draw(logits, uniforms, self.params.top_k, self.params.top_p)
        if self._group is None:
            return drawn
        # One bit of difference could end a request on one rank alone, and hang the others.
        return Drawn(*(self._group.broadcast_(x.contiguous()) for x in drawn))

    def _logits(self, layout: AttentionLayout, tokens: Tensor | slice, **inputs: Any) -> Tensor:
        return self.policy.logits(run_layout(self.policy.body.module, layout, **inputs)[tokens])


def _prefill_row(request: ActiveRequest) -> PrefillRow:
    kept = [*request.snapshots, StateAt(request.length, request.slot)] if request.slot else []
    ids = request.all_ids()
    return PrefillRow(ids, request.blocks, request.num_cached, request.initial_state, kept)


def graph_rows(requests: int, is_kept: bool) -> int:
    """The rows of the graph for this many requests. A large one is at most a fifth padding.

    Up to 64 rows, a step's time goes to reading the weights and launching kernels. So finer sizes
    there repay their capture only if the graphs are kept for later rollouts.
    """
    power = _next_power_of_two(requests)
    step = min(max(power // 8, 8 if is_kept else 64), power)
    return -(-requests // step) * step


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
