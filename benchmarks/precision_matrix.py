"""Every trainer x dtype x ZeRO stage x number of ranks, against an fp64 reference.

    python -m benchmarks.precision_matrix [TRAINER or SPLIT ...]

A split is sequence, tensor or tiles. Those have cells of their own, at stages 2 and 3 on two ranks.

Errors are printed as shares of their tolerance, which tests/support/matrix.py derives. It uses a
GPU if there is one.
"""

import sys
import tempfile

from tests.support import matrix, tiny
from tests.support.ranks import Job


def main(names: list[str]) -> int:
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        world = tiny.World(folder)
        world.model(), world.model(classifier=True)
        for ranks in (1, 2):
            cells = [cell for cell in matrix.ALL + matrix.SPLIT_CELLS if cell.ranks == ranks]
            cells = [x for x in cells if {x.trainer, x.split} & set(names) or not names]
            results |= Job(ranks, matrix.run_cells, cells, world, folder).results(3600)[0]
    for cell, errors in results.items():
        shares = "  ".join(f"{name} {share:.2f}" for name, share in errors.items())
        print(f"{cell:32}{shares}  {'ok' if max(errors.values()) <= 1 else 'FAILED'}")
    passed = sum(max(errors.values()) <= 1 for errors in results.values())
    print(f"{passed} passed, {len(results) - passed} failed")
    return int(passed < len(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
