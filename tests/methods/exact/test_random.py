"""Seeded problems against enumeration of the complementarity patterns."""

from functools import cache

import numpy as np
import pytest

import bilevel as bl
from tests.methods.exact.oracle import enumerated, random_instance, rescaled
from tests.methods.exact.spellings import SPELLINGS, build

# The later seeds are ones that a wider search found to be hard.
SEEDS = {
    "plain": [*range(14), 31],
    "integer": [*range(5), 22, 45],
    "dual": range(12),
    "chain": range(6),
    "game": range(2, 8),
}


@cache
def optimum(kind, seed):
    return enumerated(random_instance(seed, kind))


def problem(kind, seed):
    """Seeds go through the spellings, as they are, with rows rescaled, and with columns rescaled too."""
    instance, scaling = random_instance(seed, kind), seed // 4 % 3
    return build(rescaled(instance, seed, 2 * (scaling == 2)) if scaling else instance, SPELLINGS[seed % 4])


def status_of(value):
    return "optimal" if np.isfinite(value) else "infeasible" if value > 0 else "unbounded"


def assert_no_false_claim(result, best):
    # The oracle is good to about 1e-7, and a point may be infeasible by 1e-6.
    size = 1 + abs(best) if np.isfinite(best) else 0.0
    assert result.bound is None or result.bound <= best + 1e-6 * size
    assert result.value is None or result.value >= best - 1e-5 * size
    if result.status in ("optimal", "infeasible", "unbounded"):
        assert result.status == status_of(best)
        assert result.value <= best + 1e-5 * size


def test_the_seeds_cover_every_status():
    assert {status_of(optimum("plain", seed)) for seed in SEEDS["plain"]} == {
        "optimal",
        "infeasible",
        "unbounded",
    }


@pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind, seeds in SEEDS.items() for seed in seeds])
def test_auto_agrees_with_enumeration(kind, seed):
    result = problem(kind, seed).solve()
    assert result.status == status_of(optimum(kind, seed))
    assert_no_false_claim(result, optimum(kind, seed))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", ["plain", "integer"])
def test_the_answer_is_the_same_in_any_units(kind, seed):
    instance, weight = rescaled(random_instance(seed, kind), seed, 6), 1e-10 if seed % 2 else 1e10
    instance.leader |= {key: weight * instance.leader[key] for key in ("Q", "c")}
    result = build(instance).solve("global")
    assert result.status == status_of(optimum(kind, seed))
    assert result.value / weight == pytest.approx(optimum(kind, seed), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("kind", ["plain", "integer", "dual"])
def test_big_m_with_derived_bounds_agrees_with_enumeration(kind):
    solved = 0
    for seed in SEEDS[kind]:
        try:
            result = problem(kind, seed).solve("big_m")
        except bl.MethodError:
            continue
        solved += 1
        assert result.status == status_of(optimum(kind, seed)), seed
        assert_no_false_claim(result, optimum(kind, seed))
    assert solved >= 2


@pytest.mark.parametrize(
    "options",
    [
        {"method": "big_m", "slack_bound": 2.0, "dual_bound": 2.0},
        {"method": "global", "node_limit": 1},
        {"method": "scp", "max_iterations": 3},
        {"method": "gradient", "max_iterations": 3},
    ],
    ids=lambda options: options["method"],
)
def test_methods_that_may_fall_short_claim_nothing_false(options):
    solved = 0
    for seed in range(6):
        try:
            result = problem("plain", seed).solve(**options)
        except (bl.MethodError, bl.NoResponseError):
            continue
        solved += 1
        assert_no_false_claim(result, optimum("plain", seed))
    assert solved >= 2
