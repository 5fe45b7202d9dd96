"""A run on the virtual device, with its plan's estimates over what was measured."""

import gc
import logging
from unittest import mock

import rlhf
from rlhf.engine.engine import Engine
from rlhf.planning import plan as planning
from rlhf.planning.timing import work_by_phase
from rlhf.trainers.api import AnyTrainer
from tests.support.cuda import counters

# Stage 3's defaults are for models a thousand times as large, and would keep these ones whole.
ZERO3 = [
    "deepspeed=zero3",
    "deepspeed.persistence_threshold=1000",
    "deepspeed.prefetch_size=20000",
    "deepspeed.max_live_parameters=300000",
    "deepspeed.max_reuse_distance=300000",
]
UNSAVED = "checkpoint.every=null"


def _checked_close(engine, close=Engine.close):
    """ZeRO-3 holds a weight whole through every pass, if code outside the model has read it."""
    if engine.is_sharded:
        assert not getattr(engine._backend.ds_engine.module, "_external_params", None)
    close(engine)


def run(trainer, overrides, output):
    """The plan, with each estimate over what was measured as "ratios". Work is the last step's."""
    gc.collect()
    earlier, totals = counters.held, []
    counters.reset()

    def count(info):
        # A ring sends all of a tensor but the rank's own share, and an all-reduce does so twice.
        sent = counters.collective_bytes.total() + counters.collective_bytes["all_reduce"]
        totals.append((counters.matmul_flops, sent, counters.copied_bytes))

    config = rlhf.load_config(trainer, [*overrides, f"output_dir={output}"])
    with (
        mock.patch.object(logging.getLogger("rlhf.engine.recovery"), "warning") as out_of_memory,
        mock.patch.object(planning, "assess", wraps=planning.assess) as assess,
        mock.patch.object(Engine, "close", autospec=True, side_effect=_checked_close),
    ):
        AnyTrainer(config, callbacks=[count]).fit()
    assert not out_of_memory.called
    workload, _, choices = assess.call_args.args
    plan = planning.assess(*assess.call_args.args).to_json()
    ratios = {"peak": plan["peak_gib"] * 2**30 / (counters.peak - earlier)}
    matmul, sent, copied = (last - first for first, last in zip(*totals, strict=True))
    counted = {"matmul": matmul, "sent": sent * (1 - 1 / workload.ranks)}
    counted["copied"] = (
        copied if choices.deepspeed.offload_optimizer or choices.offload_activations else 0
    )
    work = [x for phase in work_by_phase(workload, choices).values() for x in phase]
    ratios |= {name: sum(getattr(x, name) for x in work) / n for name, n in counted.items() if n}
    return plan | {"ratios": ratios, "held": counters.peak - earlier}
