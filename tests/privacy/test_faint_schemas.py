"""What the coordinator makes of histograms in which no single bin stands out."""

import numpy as np
import pytest

from covey.horizontal.private import histograms
from covey.horizontal.private.agreement import _likely_labels
from covey.horizontal.private.drafts import Draft, refined, rough
from covey.horizontal.private.faint import likeliest_rows
from covey.horizontal.private.spelling import readings

ROWS, DEVIATION = 400, 70.0


def census(values, rng):
    bins = histograms.NUMBERS.start + np.searchsorted(histograms.EDGES, values, "right")
    return rng.normal(np.bincount(bins, minlength=histograms.CENSUS), DEVIATION)


@pytest.mark.parametrize(("middle", "spread"), [(0.5, None), (50, 9), (0.02, 0.003), (3e4, 4e3)])
def test_a_faint_column_mostly_gets_a_range_that_holds_it(middle, spread):
    rng, held = np.random.default_rng(0), 0
    values = rng.normal(middle, spread, ROWS) if spread else rng.integers(2, size=ROWS)
    for _ in range(20):
        low, high = rough(Draft("x"), census(values, rng), DEVIATION, ROWS).ends or (0, -1)
        held += np.mean((low <= values) & (values <= high)) > 0.9 and high < 20 * middle
    assert held > 10


def test_noise_alone_seldom_gives_a_range():
    noise = np.random.default_rng(0).normal(0, DEVIATION, (40, histograms.CENSUS))
    noise[:, histograms.GAP] += ROWS
    assert sum(bool(rough(Draft("x"), counts, DEVIATION, ROWS).ends) for counts in noise) <= 2


def test_noise_does_not_make_a_target_of_text_a_sure_number():
    rng, rows = np.random.default_rng(0), 6 * DEVIATION
    noise = rng.normal(0, DEVIATION, (60, histograms.CENSUS))
    noise[:, histograms.TEXT] += rows / 2
    misread = [d for counts in noise if (d := rough(Draft("y"), counts, DEVIATION, rows)).ends]
    assert misread
    assert all(draft.doubtful for draft in misread)
    numbers = census(rng.normal(50, 9, 2 * ROWS), rng)
    assert not rough(Draft("y"), numbers, DEVIATION, 2 * ROWS).doubtful


def test_slices_that_stand_out_only_together_narrow_a_range():
    counts = np.zeros(histograms.SLICES)
    counts[8:14] = 3 * DEVIATION
    assert refined(Draft("x", "number", (0.0, 32.0)), counts, DEVIATION).ends == (4, 18)


def test_the_rows_are_told_from_all_columns_together():
    rng = np.random.default_rng(0)
    censuses = [(census(rng.normal(50 * n, 9 * n, ROWS), rng), DEVIATION) for n in range(1, 13)]
    assert likeliest_rows(censuses) == pytest.approx(ROWS, rel=0.3)


def test_two_faint_labels_are_taken_and_noise_alone_gives_none():
    counts = np.random.default_rng(0).normal(size=(200, 4096))
    assert not any(len(_likely_labels(noise, texts=False)) for noise in counts)
    counts[0, :2] = 3.5
    assert sorted(_likely_labels(counts[0], texts=False)) == [0, 1]


def test_a_label_is_read_although_some_letter_loses_its_vote():
    votes = np.random.default_rng(0).normal(size=(histograms.LETTERS, 256))
    votes[range(4), list(b"yes\0")], votes[1, 200] = 4, 4.5
    first, *others = readings(votes, 1.0, rows=8)
    assert (first != "yes", others[0]) == (True, "yes")
