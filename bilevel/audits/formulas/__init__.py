"""Regressions given by a formula. statsmodels or pyfixest reports every number; a fast model searches."""
