"""Proofs about the global optimum: one file a proof, whichever method found the point."""
