from hypothesis import given
from hypothesis import strategies as st

from rlhf.engine.split import Limits, split

limits = st.builds(Limits, st.none() | st.integers(1, 5), st.integers(1, 200), st.integers(1, 400))


@given(st.lists(st.integers(1, 99), min_size=1, max_size=30), limits, st.integers(1, 5))
def test_every_row_counts_once_and_ranks_stay_in_step(sizes, limits, ranks):
    plans = [split(sizes, limits, rank, ranks) for rank in range(ranks)]
    assert len({len(plan) for plan in plans}) == 1
    real = [[micro.rows for micro in plan if not micro.is_filler] for plan in plans]
    assert sorted(row for plan in real for rows in plan for row in rows) == list(range(len(sizes)))
    loads = [sum(sizes[row] for rows in plan for row in rows) for plan in real]
    assert max(loads) - min(loads) <= max(sizes)
    for lengths in ([sizes[row] for row in rows] for plan in real for rows in plan):
        fits = sum(lengths) <= limits.tokens and len(lengths) * max(lengths) <= limits.padded_tokens
        assert len(lengths) == 1 or (fits and len(lengths) <= (limits.rows or 99))


def test_rows_of_one_origin_stay_neighbours_on_one_rank():
    origins, sizes = list("abcdabcd"), [9, 2, 7, 4, 1, 8, 3, 6]
    for rank in (0, 1):
        (micro,) = split(sizes, Limits(None, 99, 99), rank, 2, origins)
        assert [origins[row] for row in micro.rows[::2]] == [
            origins[row] for row in micro.rows[1::2]
        ]
