"""Proofs about the global optimum, whichever method found the point."""

from bilevel.bounds.base import Bound, Certificate, Request
from bilevel.bounds.registry import best_certificate, check_bound

__all__ = ["Bound", "Certificate", "Request", "best_certificate", "check_bound"]
