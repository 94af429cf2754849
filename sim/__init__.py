"""GEMV schedules, machine files and the physical simulator."""
