"""What a GEMV must compute, in NumPy."""

from pipelens.reference.product import gemv

__all__ = ["gemv"]
