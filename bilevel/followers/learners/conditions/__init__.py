"""A learner's KKT system, as expressions and as a textbook writes it."""
