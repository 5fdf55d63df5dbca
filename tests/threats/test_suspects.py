"""The ranking of rows and columns, against the attacked arrays themselves."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import bilevel as bl

RNG = np.random.default_rng(0)
X0 = RNG.normal(size=(40, 3))
Y0 = X0 @ [1.0, -1.0, 0.3] + RNG.normal(size=40)


def solved(objective, constraints):
    problem = bl.Problem(cp.Minimize(objective), constraints)
    return problem, problem.solve(prove=False)


def test_edited_features_are_ranked_by_their_change_and_drawn():
    X = cp.Variable(X0.shape)
    model = bl.LogisticRegression(X, Y0 > 0)
    found = bl.suspects(*solved(cp.sum_squares(X - X0), [model, model.coef[1] >= 0]))
    by_row = np.linalg.norm(X.value - X0, axis=1)
    assert found.rows.tolist() == np.argsort(-by_row).tolist()
    assert found.row_changes == pytest.approx(by_row[found.rows])
    assert found.column_changes == pytest.approx(np.linalg.norm(X.value - X0, axis=0)[found.columns])
    assert (found.names[0], len(found.top(0.05))) == ("x1", 2)
    rows, columns = bl.plots.suspect_ranking(found)
    assert rows.lines[0].get_xydata()[1] == pytest.approx([1 / 40, by_row.max() ** 2 / (by_row @ by_row)])
    assert sum(bar.get_width() for bar in columns.patches) == pytest.approx(1)


def test_only_the_changed_response_is_listed():
    delta = cp.Variable(40)
    model = bl.OLS(pd.DataFrame(X0[:, :1], columns=["dose"]), Y0 + delta)
    found = bl.suspects(*solved(cp.norm1(delta), [model, model.coef[0] <= 0]))
    # An ℓ1 attack on a slope spends everything on the row that is farthest out.
    assert found.top(0.5).tolist() == [np.abs(X0[:, 0] - X0[:, 0].mean()).argmax()]
    assert found.names == ("y",) and "changes 1 of 40 rows" in str(found)


@pytest.mark.parametrize("column", ["y", "sample_weight"])
def test_a_flipped_label_and_a_dropped_row_each_count_one(column):
    pick, signs = cp.Variable(40, boolean=True), np.sign(Y0)
    data = {"y": cp.multiply(signs, 1 - 2 * pick)} if column == "y" else {"y": signs, column: 1 - pick}
    model = bl.LogisticRegression(X0, **data)
    found = bl.suspects(
        *solved(cp.sum(pick), [model, model.coef[0] <= 0.8 * bl.LogisticRegression(X0, signs).fit().coef[0]])
    )
    assert found.rows.tolist() == np.flatnonzero(pick.value).tolist() != []
    assert set(found.row_changes) == {1} and found.names == (column,)


def test_a_handwritten_learner_is_ranked_by_the_leaders_array():
    delta, other, mean = cp.Variable(3, name="delta"), cp.Variable(2, name="other"), cp.Variable()
    follower = bl.Argmin(cp.Minimize(cp.square(cp.sum(delta) / 3 - mean)), variables=[mean])
    effort = cp.sum_squares(cp.multiply([2, 1, 3], delta))
    assert bl.suspects(*solved(effort, [follower, mean >= 1])).rows.tolist() == [1, 0, 2]
    problem, result = solved(effort + cp.sum_squares(other), [follower, mean >= 1])
    with pytest.raises(bl.InputError, match=r"Pass of=.*delta"):
        bl.suspects(problem, result)
    assert bl.suspects(problem, result, of=delta).names == ("delta",)


def test_a_kernel_learners_table_is_ranked():
    delta = cp.Variable(40)
    model = bl.KernelRidge(X0, Y0 + delta, gamma=1.0)
    found = bl.suspects(*solved(cp.norm1(delta), [model, model.decision_function(X0[7]) >= 9]))
    assert (found.rows.tolist(), found.names) == ([7], ("y",))


def test_a_result_with_no_attack_is_refused():
    delta = cp.Variable(40, bounds=[0, 0])
    model = bl.OLS(X0, Y0 + delta)
    with pytest.raises(bl.InputError, match="infeasible"):
        bl.suspects(*solved(cp.norm1(delta), [model, model.coef[0] <= 0]))
