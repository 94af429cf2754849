"""What a GEMV must compute, in NumPy."""
