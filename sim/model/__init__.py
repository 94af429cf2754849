"""The physical model of a GEMV kernel on a GPU, on SimPy."""
