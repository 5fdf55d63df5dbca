"""The libraries that report a regression, with the conventions of their standard errors."""
