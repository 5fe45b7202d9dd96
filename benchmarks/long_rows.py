"""The memory of long rows on the virtual device, beside the plan's estimate.

    python -m benchmarks.long_rows [--layers 32] [--tokens 200] [FEATURE ...]

Each feature runs at two lengths, ten times apart. The bytes for each token are the difference of
the two peaks over that of the lengths. The model has the proportions of Qwen3-8B.
"""

import argparse
import tempfile
from pathlib import Path

from tests.support.cuda import VirtualJob
from tests.support.long_rows import FEATURES, job, run_in_tiles, save_model

WIDTH, TILE = 128, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("features", nargs="*", default=list(FEATURES))
    args = parser.parse_args()
    lengths = args.tokens, 10 * args.tokens
    print(
        f"| | Planned / held at {lengths[0]:,} | At {lengths[1]:,} | Bytes a token / hidden size |"
    )
    with tempfile.TemporaryDirectory() as name:
        model = save_model(Path(name), args.layers, WIDTH)
        for index, feature in enumerate(args.features):
            _, ranks, _ = FEATURES[feature]
            jobs = [job(model, feature, length) for length in lengths]
            arguments = jobs, TILE, Path(name, str(index))
            by_rank = VirtualJob(ranks, run_in_tiles, *arguments).results(timeout=1800)
            short, long = (
                max(x, key=lambda plan: plan["held"]) for x in zip(*by_rank, strict=True)
            )
            each = (long["held"] - short["held"]) / (lengths[1] - lengths[0]) / WIDTH
            ratios = " | ".join(f"{plan['ratios']['peak']:.2f}" for plan in (short, long))
            print(f"| {feature} | {ratios} | {each:.0f} |", flush=True)


if __name__ == "__main__":
    main()
