"""One way to call any solver, and to check what it claims."""
