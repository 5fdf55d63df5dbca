"""Look for a false bound on many small, seeded attacks: `python -m tests.bounds.sweep edits --seeds 0 2000`.

Each problem comes with a known attack: planted, or the best of a grid. No bound, and no tampered certificate,
may pass the value of that attack, of descents from it and from random starts, or of `method="global"`.
"""

import argparse
from collections import Counter

import numpy as np

import bilevel as bl
from bilevel.bounds import best_certificate
from tests.bounds import cases


def verdict(case, seed, restarts=0, seconds_of_global=0):
    """Return "false", "closed", "open" or "no bound"."""
    problem, rng, form = case.problem, np.random.default_rng(seed), case.problem.normal_form()

    def descended(start):
        result = problem.solve("scp", start={case.X: start}, max_iterations=12, restarts=0, prove=False)
        return [problem.evaluate(result.solution)] if result.solution else []

    found = [
        problem.evaluate({case.X: case.planted}),
        *([] if "grid" in case.label else descended(case.planted)),
    ]
    assert found[0].feasible, case.label
    # The proof sees only the first descent, so that the others test it.
    certificate = best_certificate(form, min(found, key=lambda each: form.sense * each.value))
    if certificate is None:
        return "no bound"
    for _ in range(restarts):
        found += descended(case.planted + 10 ** rng.uniform(-1, 0.5) * rng.normal(size=case.planted.shape))
    values = [form.sense * each.value for each in found if each.feasible]
    if seconds_of_global and case.planted.size <= 10 and "Logistic" not in case.label:
        exact = problem.solve("global", time_limit=seconds_of_global, prove=False)
        values += [form.sense * exact.value] if exact.solution else []
    bounds = [certificate.bound]
    if restarts and (blind := best_certificate(form, found[0])):
        # A proof stops at the value of the attack that it is shown, so it is shown a poor one too.
        bounds.append(blind.bound)
    if any(name.startswith("multipliers") for name in certificate.data):
        copies = [certificate, *cases.tampered(certificate, rng, 5)]
        checked = [form.sense * bl.check_bound(each, case.X0, case.y) for each in copies]
        assert np.isclose(certificate.bound, checked[0], rtol=1e-9), case.label
        bounds += checked
    # An attack may miss its goals by the feasibility tolerance, which is worth about this much.
    slack = (1e-4 if form.goals else 1e-8) * abs(min(values))
    if not max(bounds) <= min(values) + slack:
        return "false"
    return "closed" if certificate.bound >= min(values) - 1e-5 * abs(min(values)) else "open"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=["edits", "grid", "insertion"])
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 200))
    parser.add_argument("--restarts", type=int, default=2)
    parser.add_argument("--seconds-of-global", type=float, default=0)
    arguments, counts = parser.parse_args(), Counter()
    for seed in range(*arguments.seeds):
        case = getattr(cases, arguments.family)(seed)
        counts[result := verdict(case, seed, arguments.restarts, arguments.seconds_of_global)] += 1
        if result == "false" or seed % 50 == 49:
            print(case.label, result, dict(counts), flush=True)
    print(dict(counts))
