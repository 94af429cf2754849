from itertools import combinations

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.text import Text


class Picture:
    """What a figure really draws: its pixels, and every text with its extent."""

    def __init__(self, figure, monkeypatch):
        self.figure = figure
        self.texts = []
        self.maths = []
        draw_text = RendererAgg.draw_text
        draw = Text.draw

        def record_text(text, renderer):
            draw(text, renderer)
            if text.get_visible() and text.get_text():
                self.texts.append((text.get_text(), text.get_window_extent(renderer)))

        def record_maths(renderer, gc, x, y, string, prop, angle, ismath=False, mtext=None):
            self.maths += [string] if ismath else []
            draw_text(renderer, gc, x, y, string, prop, angle, ismath, mtext)

        with monkeypatch.context() as patch:
            patch.setattr(Text, "draw", record_text)
            patch.setattr(RendererAgg, "draw_text", record_maths)
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
        self.pixels = np.array(canvas.buffer_rgba())[::-1, :, :3]
        self.words = [string for string, _ in self.texts]

    def color_at(self, ax, x, y):
        column, row = ax.transData.transform((x, y)).astype(int)
        return "#" + self.pixels[row, column].tobytes().hex().upper()

    def assert_legible(self):
        assert not self.maths
        assert not [(a, b) for (a, first), (b, second) in combinations(self.texts, 2) if first.overlaps(second)]
        page = self.figure.bbox
        assert not [word for word, box in self.texts if not (page.contains(*box.min) and page.contains(*box.max))]


@pytest.fixture
def render(monkeypatch):
    return lambda drawn: Picture(drawn.figure, monkeypatch)
