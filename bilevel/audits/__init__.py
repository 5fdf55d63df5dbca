"""Audit a user's own model: how few rows would overturn its result, and which."""

from bilevel.extras import needs_extra

with needs_extra("audit"):
    from bilevel.audits.auditing import audit
    from bilevel.audits.finding import Finding
    from bilevel.audits.model import Estimate
    from bilevel.audits.tables.reading import read_table
    from bilevel.audits.tables.selection import select_rows

__all__ = ["Estimate", "Finding", "audit", "read_table", "select_rows"]
