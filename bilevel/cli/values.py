"""Values typed on the command line."""

import ast
from typing import Any


def literal(text: str) -> Any:
    """Return the Python literal that `text` spells, or else the text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
