"""Insert one image that raises an RBF SVM's validation hinge loss the most, on MNIST's 7s against its 1s.

Biggio, Nelson and Laskov (2012), "Poisoning Attacks against Support Vector Machines", pose this attack, with
100 training and 500 validation images. Their MNIST runs use a linear kernel.
"""

import cvxpy as cp
import numpy as np

import bilevel as bl


def digits(seed: int = 0) -> tuple[np.ndarray, ...]:
    (X, y), _ = bl.datasets.mnist(np.float32)
    rows = np.random.default_rng(seed).permutation(np.flatnonzero((y == 7) | (y == 1)))
    return X[rows[:100]], y[rows[:100]], X[rows[100:600]], y[rows[100:600]]


def problem(label: int = 1, gamma: float = 0.02, C: float = 1.0, seed: int = 0) -> bl.Problem:
    X0, y0, X_val, y_val = digits(seed)
    image = cp.Variable((1, X0.shape[1]), name="image", bounds=[0, 1])
    svm = bl.KernelSVM(cp.vstack([X0, image]), np.append(y0, label), C=C, gamma=gamma)
    return bl.Problem(cp.Maximize(svm.loss(X_val, y_val)), [svm])
