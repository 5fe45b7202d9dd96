"""GRPO on hybrids, on attention sinks, and with images: on the fast paths, and in the exact mode.

Their recurrent layers need flash-linear-attention, or the part counts as fallen back.
"""

from pathlib import Path
from typing import Any

from benchmarks.gpu.inputs import UNIT_ROUNDOFF, column
from benchmarks.gpu.session import Session, require
from tests.support import tiny, vision
from tests.support.ranks import train

_FAMILIES = ("lfm2", "bamba", "gpt_oss")
_WITH_IMAGES = ("qwen3_5", "gemma3")
_MOST_ROUNDINGS = 16  # in the mean gap between the sampler and the trainer


def check(session: Session) -> None:
    precision = session.scale.precisions[0]
    session.figures |= session.run(_gaps, precision, session.folder)
    for family, (default, exact) in session.figures.items():
        limit = _MOST_ROUNDINGS * UNIT_ROUNDOFF[precision]
        require(default <= limit, f"{family}: the sampler's log-probs are {default:.3g} off")
        require(exact == 0, f"{family}: in the exact mode they are up to {exact:.3g} off")


def _gaps(precision: str, folder: Path) -> dict[str, Any]:
    """For each family: the mean gap by default, and the largest in the exact mode."""
    world, gallery = tiny.World(folder), vision.Gallery(folder / "gallery")
    figures: dict[str, list[float]] = {family: [] for family in _FAMILIES + _WITH_IMAGES}
    for family, gaps in figures.items():
        for is_exact, metric in [(False, "sampler_gap"), (True, "sampler_gap_max")]:
            run = folder / f"{family}-{is_exact}"
            own = [f"precision={precision}", f"numerics.exact={is_exact}", "train.steps=1"]
            own += [
                "numerics.fp32_attention=false",
                "train.batch_size=2",
                "rollout.max_new_tokens=3",
            ]
            if family in _WITH_IMAGES:
                train(*gallery.settings("grpo", run, *own, family=family))
            else:
                own.append("reward.fn=tests.support.tiny:sum_of_ids")
                train("grpo", world.settings("grpo", run, *own, family=family))
            gaps.append(column(run, f"precision/{metric}")[0])
    return figures
