"""Threats as choices among moves, posed as bilevel problems."""
