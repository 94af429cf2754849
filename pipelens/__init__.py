"""Schedule, check, simulate and run a GPU kernel's main loop from one description."""
