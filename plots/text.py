"""Users' text on a figure: drawn literally, measured cheaply, and shortened to fit."""

from functools import lru_cache
from typing import Any

from matplotlib import rcParams
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ft2font import FT2Font

FONT_PT = 9.0
SMALL_PT = 8.0
TITLE_PT = 11.0
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties that keep `$` and backslashes from being read as markup."""

_HINTING_ALLOWANCE = 1.06  # Glyphs fitted to the pixel grid can be wider than their outlines.
_NARROWEST_EM = 0.2
_ELLIPSIS = "…"


@lru_cache(maxsize=8192)
def _glyph(character: str, families: tuple[str, ...], weight: str) -> tuple[str, float]:
    """What to draw for a character, and its width in ems. One that no font can show becomes its Python escape."""
    if character.isprintable():
        for family in families:
            font = get_font(findfont(FontProperties(family=[family], weight=weight)))
            if font.get_char_index(ord(character)):
                return character, _advance_em(font, character)
    escape = character.encode("unicode_escape").decode()
    return escape, 0.7 * len(escape)


def _advance_em(font: FT2Font, character: str) -> float:
    font.set_size(100, 72)
    return font.load_char(ord(character)).linearHoriAdvance / 65536 / 100


def _glyphs(text: str, weight: str) -> list[tuple[str, float]]:
    families = tuple(rcParams["font.family"])
    return [_glyph(character, families, weight) for character in text]


def width_pt(text: str, size_pt: float = FONT_PT, weight: str = "normal") -> float:
    """A slight overestimate of the text's width, which needs no renderer."""
    return sum(em for _, em in _glyphs(text, weight)) * size_pt * _HINTING_ALLOWANCE


def fit(text: str, room_pt: float, size_pt: float = FONT_PT, weight: str = "normal", *, keep_end: bool = False) -> str:
    """One drawable line no wider than `room_pt`, cut at its end or, with `keep_end`, in its middle."""
    room_em = room_pt / size_pt / _HINTING_ALLOWANCE
    most = max(1, int(room_em / _NARROWEST_EM))
    if len(text) <= most:
        glyphs = _glyphs(text, weight)
        if sum(em for _, em in glyphs) <= room_em:
            return "".join(shown for shown, _ in glyphs)
    room_em -= _glyphs(_ELLIPSIS, weight)[0][1]
    end_em = room_em * 0.6 if keep_end else 0.0
    start = _take(_glyphs(text[:most], weight), room_em - end_em)
    end = _take(_glyphs(text[-most:], weight)[::-1], end_em)[::-1]
    return "".join([*start, _ELLIPSIS, *end])


def _take(glyphs: list[tuple[str, float]], room_em: float) -> list[str]:
    taken = []
    for shown, em in glyphs:
        room_em -= em
        if room_em < 0:
            break
        taken.append(shown)
    return taken
