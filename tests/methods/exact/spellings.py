"""One `Instance`, written in cvxpy in the ways that different users would."""

import cvxpy as cp
import numpy as np

import bilevel as bl
from tests.methods.exact.oracle import WHOLE_VALUES

SPELLINGS = ("blocks", "maximize", "quad_form", "scalars")


def build(instance, spelling="blocks"):
    """Return the problem.

    "blocks" splits each follower's objective by variable, "maximize" also negates it, "quad_form" has one
    form over all variables, and "scalars" has a variable for each entry and a constraint for each row.
    """
    n, nx, whole = len(instance.leader["c"]), instance.nx, instance.whole
    parts = [slice(0, whole), slice(whole, nx), *(level["own"] for level in instance.followers)]
    if spelling == "scalars":
        parts = [slice(k, k + 1) for k in range(n)]
    variables = {
        (part.start, part.stop): cp.Variable(
            () if spelling == "scalars" else part.stop - part.start,
            name=f"{'x' if part.start < nx else 'y'}{part.start}",
            integer=part.start < whole,
        )
        for part in parts
        if part.stop > part.start
    }
    blocks = [(slice(*ends), variable) for ends, variable in variables.items()]
    write = _Scalars(blocks) if spelling == "scalars" else _Matrices(blocks, spelling == "quad_form")
    cost, constraints = write.leader_cost(instance.leader), write.rows(instance.leader)
    for part, variable in blocks:
        constraints += [variable >= WHOLE_VALUES[0], variable <= WHOLE_VALUES[-1]] * (part.start < whole)
    for level in instance.followers:
        own = [variable for part, variable in blocks if level["own"].start <= part.start < level["own"].stop]
        f, rows = write.follower_cost(level), write.rows(level)
        follower = bl.Argmin(
            cp.Maximize(-f) if spelling == "maximize" else cp.Minimize(f), rows, variables=own
        )
        if instance.prices.size and level is instance.followers[0]:
            inequalities = rows[: len(level["b"]) if spelling == "scalars" else 1]
            cost += instance.prices @ cp.hstack([follower.dual(row) for row in inequalities])
        constraints.append(follower)
    return bl.Problem(cp.Minimize(cost + instance.leader["c0"]), constraints)


class _Matrices:
    def __init__(self, blocks, as_one_form):
        self.blocks, self.as_one_form = blocks, as_one_form
        self.z = cp.hstack([variable for _, variable in blocks])

    def linear(self, A):
        if self.as_one_form:
            return A @ self.z
        used = [(part, variable) for part, variable in self.blocks if A[..., part].any()]
        return sum(A[..., part] @ variable for part, variable in used or self.blocks[:1])

    def rows(self, level):
        inequalities = [self.linear(level["A"]) <= level["b"]] if level["b"].size else []
        return inequalities + ([self.linear(level["Aeq"]) == level["beq"]] if level["beq"].size else [])

    def leader_cost(self, level):
        linear = level["c"] @ self.z
        return 0.5 * cp.quad_form(self.z, level["Q"]) + linear if level["Q"].any() else linear

    def follower_cost(self, level):
        Q, own = level["Q"], level["own"]
        if self.as_one_form:
            return 0.5 * cp.quad_form(self.z, Q) + level["c"] @ self.z
        y = next(variable for part, variable in self.blocks if part == own)
        cost = level["c"][own] @ y
        for part, other in self.blocks:
            if Q[part, own].any():
                cost += cp.quad_form(y, Q[own, own]) / 2 if other is y else other @ Q[part, own] @ y
        return cost


class _Scalars:
    def __init__(self, blocks):
        self.z = [variable for _, variable in blocks]

    def linear(self, row):
        return sum(a * z for a, z in zip(row, self.z, strict=True) if a) if row.any() else 0 * self.z[0]

    def rows(self, level):
        inequalities = [b - self.linear(a) >= 0 for a, b in zip(level["A"], level["b"], strict=True)]
        return inequalities + [self.linear(a) == b for a, b in zip(level["Aeq"], level["beq"], strict=True)]

    def leader_cost(self, level):
        """The polynomial, term by term: convex as a whole, but not by cvxpy's rules."""
        cost, Q, z = sum(c * z for c, z in zip(level["c"], self.z, strict=True)), level["Q"], self.z
        for i, j in zip(*np.nonzero(np.triu(Q)), strict=True):
            cost += Q[i, i] / 2 * z[i] ** 2 if i == j else Q[i, j] * z[i] * z[j]
        return cost

    def follower_cost(self, level):
        is_own = np.zeros(len(self.z), dtype=bool)
        is_own[level["own"]] = True
        cost = sum(c * z for c, z, own in zip(level["c"], self.z, is_own, strict=True) if own)
        Q, z = level["Q"] * (is_own | is_own[:, None]), self.z
        for i, j in zip(*np.nonzero(np.triu(Q)), strict=True):
            cost += Q[i, i] / 2 * z[i] ** 2 if i == j else Q[i, j] * z[i] * z[j]
        return cost
