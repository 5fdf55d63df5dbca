"""Learners with an RBF or a polynomial kernel."""
