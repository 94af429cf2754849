"""Loop bodies, their dependencies, schedulers, programs and the verifier. No SimPy and no CUDA."""
