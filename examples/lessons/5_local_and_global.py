import marimo

__generated_with = "0.26.1"
app = marimo.App(width="medium", app_title="5. Local and global", css_file="course.css")

with app.setup:
    import cvxpy as cp
    import marimo as mo
    import matplotlib.pyplot as plt
    import numpy as np

    import bilevel as bl


@app.cell(hide_code=True)
def _():
    mo.md(r"""
    # 5. Local, global, a wrong big-M and a dual bound

    The leader chooses $x$ in $[0, 10]$ to minimise $\tfrac14 (x - 3)^2 - 1.2\,y$. The follower takes the least $y$ with

    $$\begin{gathered} y \ge 0, \qquad y \ge x - 4, \\ 0.02\,y \ge 0.08\,x - 0.56. \end{gathered}$$

    The follower's reaction has three pieces, one for each constraint that can bind. There are three ways to
    deal with the complementarity $\lambda_i s_i = 0$ between multipliers and slacks.

    - **Local.** Follow the gradient from a start. It is quick, and ends in whichever valley it began in.
    - **Global.** Branch on $\lambda_i = 0$ or $s_i = 0$, and bound each branch by a relaxation. It ends
      with a proof.
    - **Big-M.** Write $\lambda_i \le M z_i$ and $s_i \le M' (1 - z_i)$ with $z_i \in \{0, 1\}$, for a
      mixed-integer solver. That is the same problem only if $M$ and $M'$ are large enough.
    """)


@app.cell
def _():
    x, y = cp.Variable(name="x", bounds=[0, 10]), cp.Variable(name="y")
    follower = bl.Argmin(cp.Minimize(y), [y >= 0, y >= x - 4, 0.02 * y >= 0.08 * x - 0.56], variables=[y])
    problem = bl.Problem(cp.Minimize(cp.square(x - 3) / 4 - 1.2 * y), [follower])
    proved = problem.solve("global")

    grid = np.linspace(0, 10, 101)
    costs = [problem.evaluate({x: at}).value for at in grid]
    return costs, grid, problem, proved, x


@app.cell
def _():
    start = mo.ui.slider(0, 10, step=0.5, value=1, label="start", show_value=True, debounce=True)
    big_m = mo.ui.slider(
        steps=[2, 5, 10, 20, 40, 50, 100, 1000], value=10, label="$M$", show_value=True, debounce=True
    )
    mo.hstack([start, big_m], justify="start", wrap=True)
    return big_m, start


@app.cell
def _(big_m, problem, start, x):
    local = problem.solve("scp", start={x: start.value})
    guessed = problem.solve("big_m", dual_bound=big_m.value)
    return guessed, local


@app.cell(hide_code=True)
def _(costs, grid, guessed, local, proved, start, x):
    _figure, _ax = plt.subplots(figsize=(7, 3.8), layout="constrained")
    _ax.plot(grid, costs, color="0.4")
    _ax.axvline(start.value, color="C0", linestyle=":", label="start")
    for _result, _marker in ((local, "C0o"), (guessed, "C3x"), (proved, "C2s")):
        _label = f"{_result.method}: {round(_result.value, 2) + 0.0:.2f}, {_result.status}"
        _ax.plot(
            _result.solution[x], _result.value, _marker, markersize=11, fillstyle="none", mew=2, label=_label
        )
    _ax.set(xlabel="$x$", ylabel="leader's cost")
    _ax.legend(frameon=False)
    _figure


@app.cell(hide_code=True)
def _():
    mo.md(r"""
    With a small $M$ the mixed-integer solver finishes normally, on the wrong problem. The status is
    `optimal` only when the bounds that were used follow from the model.

    ## A bound without branching

    Branching does not scale to thousands of rows, but duality does. Ask for the least edit after which an
    SVM fits a given $(w, b)$. With the model fixed, stationarity is $d + 1$ equations, each a sum over
    rows. Give them prices $\nu$:

    $$g(\nu) = \min_{X, \alpha}\ \sum_i \|x_i - x_i^0\|^2 + \nu^\top \Big( \sum_i \alpha_i y_i \begin{bmatrix} x_i \\ 1 \end{bmatrix} - \begin{bmatrix} w \\ 0 \end{bmatrix} \Big),$$

    where each $\alpha_i$ agrees with its own row's margin. The rows no longer interact, so each is solved
    exactly. Every real attack makes the bracket 0, so it costs at least $g(\nu)$, whatever $\nu$ is.
    """)


@app.cell
def _():
    size = mo.ui.slider(
        steps=[4, 6, 10, 20, 60, 200, 600], value=6, label="rows", show_value=True, debounce=True
    )
    size
    return (size,)


@app.cell
def _(size):
    labels = np.resize([1.0, -1.0], size.value)
    X0 = np.random.default_rng(0).normal(size=(size.value, 2)) + np.outer(labels, [1, 0])
    X = cp.Variable(X0.shape, name="X")
    svm = bl.SVM(X, labels)
    pinned = bl.Problem(cp.Minimize(cp.sum_squares(X - X0)), [svm, svm.coef == [0.5, 1], svm.intercept == 0])
    attack = pinned.solve("decomposition")
    rechecked = bl.check_bound(attack.certificate, X0, labels)
    mo.md(
        f"The attack costs **{attack.value:.4f}**. None costs less than **{rechecked:.4f}**: a gap of {attack.gap:.3%}."
    )


@app.cell(hide_code=True)
def _():
    mo.md(r"""
    ## Exercises

    **1.** What is the least $M$ that keeps the global optimum?

    /// details | Solution
    There the third constraint binds alone, and stationarity reads $1 - 0.02\,\lambda_3 = 0$. So
    $\lambda_3 = 50$, and $M$ must be at least 50.
    ///

    **2.** Multiply the third constraint by 50. Does $M = 10$ work now? To change the code, open this lesson
    with `marimo edit`.

    /// details | Solution
    Yes: the feasible set is the same, but $\lambda_3 = 1$. A safe $M$ depends on how the constraints are
    scaled, so no one number suits every problem. A huge one is no cure either: a $z_i$ within the solver's
    tolerance of 0 then lets a large multiplier through.
    ///

    **3.** Why does the relative gap tend to shrink as rows are added?

    /// details | Solution
    At the best prices, at most $d + 1$ rows are torn between two solutions (the Shapley-Folkman lemma).
    They cause the whole gap, and their share of the cost falls as more rows move.
    ///
    """)


if __name__ == "__main__":
    app.run()
