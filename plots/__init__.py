"""Figures of timelines and results."""
