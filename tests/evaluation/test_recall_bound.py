"""The sequential test behind `can_stop`, against exact probabilities and adversarial reviews."""

from collections import defaultdict

import numpy as np
import pytest
from scipy.stats import hypergeom

from gpu_sampling.evaluation.recall_bound import SequentialSample, count_failing_misses
from gpu_sampling.evaluation.review_plan import plan_review


def make_sample(population, is_hit, outside_count=0):
    count = len(is_hit)
    return SequentialSample(
        population - np.arange(count), np.full(count, outside_count), np.array(is_hit, bool)
    )


@pytest.mark.parametrize("percent", [50, 80, 90, 95, 99, 100])
def test_failing_miss_count_is_the_first_below_the_target(percent):
    for found_count in range(1, 400):
        misses = count_failing_misses(found_count, percent / 100)
        assert 100 * found_count < percent * (found_count + misses)
        assert 100 * found_count >= percent * (found_count + misses - 1)


@pytest.mark.parametrize(("population", "miss_count"), [(60, 1), (60, 3), (40, 8)])
def test_exact_probability_of_ever_rejecting_a_true_hypothesis_is_at_most_5_percent(population, miss_count):
    """Each hit is replaced by another positive, as when many are unread. Paths with equal counts merge."""
    paths, risk = {(): 1.0}, 0.0
    for draw in range(population - miss_count + 1):
        rate, merged, examples = miss_count / (population - draw), defaultdict(float), {}
        for path, probability in paths.items():
            for is_hit, weight in ((True, rate), (False, 1 - rate)):
                extended = (*path, is_hit)
                if make_sample(population, extended).excludes_misses(miss_count):
                    risk += probability * weight
                else:
                    merged[examples.setdefault(sum(extended), extended)] += probability * weight
        paths = merged
    assert 0.02 < risk <= 0.05


def test_sample_without_hits_is_within_8_percent_of_the_smallest_valid_size():
    population, miss_count = 10_000, 18
    sizes = np.arange(population)
    smallest = np.argmax(hypergeom.pmf(0, population, miss_count, sizes) <= 0.05)
    assert not make_sample(population, [False] * (smallest - 1)).excludes_misses(miss_count)
    assert make_sample(population, [False] * int(1.08 * smallest)).excludes_misses(miss_count)


def test_later_hits_do_not_withdraw_a_rejection():
    assert make_sample(1000, [False] * 400 + [True] * 50).excludes_misses(10)


def test_rows_that_could_not_be_drawn_raise_the_bound_by_their_number():
    bounds = [make_sample(1000, [False] * 300, count).bound_misses(700) for count in (0, 4)]
    assert bounds[1] == bounds[0] + 4


def test_bound_without_draws_is_the_unread_count():
    assert make_sample(1000, []).bound_misses(1000) == 1000


@pytest.mark.parametrize("hit_count", [0, 1, 3])
def test_forecast_is_the_number_of_draws_that_rejects(hit_count):
    drawn = [True] * hit_count + [False] * 100
    count = int(np.ceil((5000 - len(drawn)) * make_sample(5000, drawn).forecast_fraction(12)))
    assert make_sample(5000, drawn + [False] * count).excludes_misses(12)
    assert not make_sample(5000, drawn + [False] * int(0.97 * count)).excludes_misses(12)


@pytest.mark.parametrize(("depth", "is_audit"), [(40, False), (7000, True)])
def test_plan_removes_a_hit_only_if_that_takes_fewer_reads(depth, is_audit):
    sample = make_sample(10_000, [True] + [False] * 1700)
    assert bool(plan_review(sample, 18, 8300, [depth], np.zeros(100, bool)).audit_size) == is_audit


@pytest.mark.parametrize(("negative_count", "is_audit"), [(20, True), (400, False)])
def test_plan_reads_deeper_if_the_ranking_has_been_poor(negative_count, is_audit):
    picked_labels = np.array([False] * negative_count + [True] * 190 + [False] * 100)
    assert bool(plan_review(make_sample(9000, []), 10, 9000, [], picked_labels).audit_size) == is_audit
