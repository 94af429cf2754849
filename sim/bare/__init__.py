"""The simulator of bare bodies, which have costs but no GEMV meaning or tiling."""
