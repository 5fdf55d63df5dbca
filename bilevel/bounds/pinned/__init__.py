"""The least edit to a classifier's features that makes it fit one given model.

`rows` states the mathematics. `hinge` and `logistic` solve one row's problem, `dual` maximises over the
prices, `unreachable` refutes a target, and `proof` turns either into a certificate.
"""
