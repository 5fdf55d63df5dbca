"""The algorithms that fit a loss and a penalty to arrays."""
