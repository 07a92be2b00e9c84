"""Reports as blocks, each with a text form and an HTML form. All escaping happens here.

The HTML has no script or style sheet, and only translucent colours, so it suits light and dark themes alike.
"""

from __future__ import annotations

import html
import math
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

_JOINERS = "\u200c\u200d"  # part of ordinary spelling and of emoji
_HIDDEN = ("Cc", "Cf", "Cs", "Zl", "Zp")
_BAR_WIDTH = 30
_TINTS = ("rgba(66,133,244,.18)", "rgba(244,160,0,.20)")
_MARKED = "background:rgba(15,157,88,.35);border-bottom:2px solid rgb(15,157,88)"
_MONO = "font-family:monospace;font-size:12px;"
_THUMBNAIL = "display:inline-block;vertical-align:top;margin:2px 4px 2px 0;outline:1px solid rgba(128,128,128,.4)"
_CELL = "padding:2px 10px;vertical-align:top;max-width:none;overflow-wrap:anywhere;"


def visible(text: str) -> str:
    """`text` on one line, with all that a terminal or a browser would act on spelled out, as `\\x1b` or `\\u202e`."""
    if text.isprintable():
        return text
    return "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _HIDDEN and char not in _JOINERS else char for char in text
    )


def shortened(text: str, most: int) -> str:
    """`text` without its middle, if it is longer than `most`."""
    return text if len(text) <= most else f"{text[: most - most // 4]} … {text[-(most // 4) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def in_bytes(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{count} B"


def _escaped(text: str) -> str:
    return f'<span dir="ltr">{html.escape(visible(text))}</span>'  # `dir` keeps Arabic from moving its neighbours


class Line(NamedTuple):
    content: str
    strong: bool = False

    def text(self) -> str:
        return visible(self.content)

    def html(self) -> str:
        style = "font-weight:bold;margin:10px 0 4px" if self.strong else "opacity:.8;margin:4px 0"
        return f'<div style="{style}">{_escaped(self.content)}</div>'


class Bar(NamedTuple):
    """A table cell that draws a share, from 0 to 1."""

    share: float

    def text(self) -> str:
        return "█" * round(self.share * _BAR_WIDTH) or "▏" * (self.share > 0)

    def html(self) -> str:
        width = math.ceil(240 * self.share)
        return f'<div style="width:{width}px;height:12px;margin-top:2px;background:#4285f4"></div>'


class Table(NamedTuple):
    """Columns whose header starts with ">" are aligned to the right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | Bar]]

    def text(self) -> str:
        cells = [[cell.text() if isinstance(cell, Bar) else visible(cell) for cell in row] for row in self.rows]
        lines = [[name.removeprefix(">") for name in self.header], *cells]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pads = [str.rjust if name.startswith(">") else str.ljust for name in self.header]
        padded = ([pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)] for line in lines)
        return "\n".join(f"  {'  '.join(line)}".rstrip() for line in padded)

    def html(self) -> str:
        right, left = "text-align:right;white-space:pre", "text-align:left;white-space:pre-wrap"
        styles = [_CELL + (right if name.startswith(">") else left) for name in self.header]

        def row(tag: str, cells: Iterable[str | Bar]) -> str:
            shown = (cell.html() if isinstance(cell, Bar) else _escaped(cell) for cell in cells)
            tagged = (f'<{tag} style="{style}">{cell}</{tag}>' for style, cell in zip(styles, shown, strict=True))
            return f"<tr>{''.join(tagged)}</tr>"

        head = row("th", (name.removeprefix(">") for name in self.header))
        body = "".join(row("td", cells) for cells in self.rows)
        style = f"{_MONO}margin:4px 0;table-layout:auto;border-collapse:collapse"
        return f'<table style="{style}"><thead>{head}</thead><tbody>{body}</tbody></table>'


class Runs(NamedTuple):
    """A text in runs, of which some are marked: by ⟦ and ⟧, or in HTML by a colour and a line."""

    runs: Sequence[tuple[str, bool]]

    def text(self) -> str:
        spelled = {ord(bracket): ascii(bracket)[1:-1] for bracket in "⟦⟧"}  # so that no text can pass for a mark
        return "".join(("⟦{}⟧" if marked else "{}").format(text.translate(spelled)) for text, marked in self.runs)

    def html(self) -> str:
        return "".join(
            f'<span style="{_MARKED}" title="carries loss">{_escaped(text)}</span>' if marked else _escaped(text)
            for text, marked in self.runs
        )


class Thumbnail(NamedTuple):
    kind: str  # "jpeg" or "png"
    base64: str
    width: int
    height: int

    def html(self) -> str:
        # Sized in the style too, since notebooks have rules of their own for images.
        style = f"width:{self.width}px;height:{self.height}px;{_THUMBNAIL}"
        return f'<img alt="thumbnail" style="{style}" src="data:image/{self.kind};base64,{self.base64}">'


class Illustrated(NamedTuple):
    """A text, and in HTML the images that it describes. Each is drawn only then, or gives the reason why not."""

    description: str
    drawings: Sequence[Callable[[], Thumbnail | str]]

    def text(self) -> str:
        return self.description

    def html(self) -> str:
        drawn = [draw() for draw in self.drawings]
        reasons = dict.fromkeys(f"  ({each})" for each in drawn if isinstance(each, str))
        images = "".join(each.html() for each in drawn if isinstance(each, Thumbnail))
        return _escaped(self.description + "".join(reasons)) + f"<div>{images}</div>" * bool(images)


class Passages(NamedTuple):
    """One row: labelled passages, such as its documents. A passage without text is a remark."""

    name: str
    passages: Sequence[tuple[str, str | Runs | Illustrated | None]]

    def text(self) -> str:
        texts = (
            (label, text.text() if isinstance(text, Runs | Illustrated) else text) for label, text in self.passages
        )
        lines = [visible(f"[{label}]" if text is None else f"[{label}] {text}") for label, text in texts]
        return f"  {visible(self.name)}  " + f"\n{' ' * (len(self.name) + 4)}".join(lines)

    def html(self) -> str:
        shown = []
        for number, (label, text) in enumerate(self.passages):
            tint = "transparent" if text is None else _TINTS[number % 2]
            body = text.html() if isinstance(text, Runs | Illustrated) else _escaped(text or "")
            shown.append(
                f'<div style="background:{tint};padding:2px 6px;margin-bottom:1px;white-space:pre-wrap">'
                f'<span style="opacity:.75;font-style:italic">{_escaped(label)}</span>  {body}</div>'
            )
        return (
            f'<div style="{_MONO}display:flex;margin:5px 0;overflow-wrap:anywhere">'
            f'<div style="flex:none;min-width:5em;padding:2px 8px 0 0;opacity:.75">{_escaped(self.name)}</div>'
            f'<div style="flex:1;min-width:0">{"".join(shown)}</div></div>'
        )


class Gallery(NamedTuple):
    """A line that has images under it in HTML."""

    content: Illustrated

    def text(self) -> str:
        return visible(self.content.text())

    def html(self) -> str:
        return f'<div style="margin:4px 0">{self.content.html()}</div>'


Block = Line | Table | Passages | Gallery


def as_text(blocks: Iterable[Block]) -> str:
    return "\n".join(block.text() for block in blocks)


def as_html(blocks: Iterable[Block]) -> str:
    # The classes keep MathJax from typesetting text between dollar signs.
    body = "".join(block.html() for block in blocks)
    return f'<div class="tex2jax_ignore mathjax_ignore" style="font-size:13px;line-height:1.4">{body}</div>'


class Report:
    """Data that prints well, in a terminal and in a notebook."""

    def _blocks(self) -> Iterable[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        return as_html(self._blocks())
