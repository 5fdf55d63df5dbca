"""Mathematics for readers: text for a terminal, LaTeX for a notebook."""

from bilevel.expressions.printing.formula import Formula
from bilevel.expressions.printing.printer import Printer, text_of

__all__ = ["Formula", "Printer", "text_of"]
