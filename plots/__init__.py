"""Figures of timelines and results. Importing this package loads matplotlib, and changes none of its settings."""

from pipelens.plots.charts import plot_accuracy, plot_depth, plot_roofline, plot_speedups
from pipelens.plots.figures import check_figure_path, save_figure
from pipelens.plots.timelines import plot_comparison, plot_overview, plot_slots, plot_timeline, plot_traffic

__all__ = [
    "check_figure_path",
    "plot_accuracy",
    "plot_comparison",
    "plot_depth",
    "plot_overview",
    "plot_roofline",
    "plot_slots",
    "plot_speedups",
    "plot_timeline",
    "plot_traffic",
    "save_figure",
]
