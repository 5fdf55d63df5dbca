"""Decomposition by rows: feature attacks on an SVM or logistic regression.

`bounds.pinned` prices the equations of one model. `search` looks for the best model by those prices, and
`hinge_attack` and `logistic_attack` turn them into edits.
"""

from bilevel.methods.decomposition.method import METHOD

__all__ = ["METHOD"]
