"""CUDA generation, the driver layer, dispatch, validation, calibration and benchmarks."""
