"""Methods that branch on complementarity, and so end with a bound."""
