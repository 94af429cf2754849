"""Spans, timelines and trace files."""
