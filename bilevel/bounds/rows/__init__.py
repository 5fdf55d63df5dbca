"""Bounds on what any k dropped, added or relabelled units of rows can do. docs/row-bounds.md derives them."""
