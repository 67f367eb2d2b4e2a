"""Showing a kernel's output in the terminal. fastai draws its progress in HTML, which becomes lines and a bar."""

import re
import shutil
import sys
from html.parser import HTMLParser
from typing import Any


def strip_colours(text: str) -> str:
    """Remove ANSI escape sequences."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text)


class _HtmlText(HTMLParser):
    """Extracts the table rows, the paragraphs and the labels of progress bars from HTML."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.rows: list[list[str]] = []
        self.bars: list[str] = []
        self._into: list[str] | None = None
        self.feed(html)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in ("tr", "p"):
            self.rows.append([])
        if tag in ("td", "th", "p", "progress") and (self.rows or tag == "progress"):
            self._into = self.bars if tag == "progress" else self.rows[-1]
            self._into.append("")

    def handle_endtag(self, tag: str) -> None:
        if tag in ("td", "th", "p", "div"):
            self._into = None

    def handle_data(self, data: str) -> None:
        if self._into is not None:
            self._into[-1] = " ".join(f"{self._into[-1]} {data}".split())

    def lines(self) -> list[str]:
        """Return the rows as lines of text, in columns."""
        rows = [row for row in self.rows if any(row)]
        widths = [max(len(title), 8) for title in rows[0]] if rows else []
        return ["  ".join(map(str.ljust, row, widths + [0] * len(row))).rstrip() for row in rows]


class Screen:
    """Prints one kernel's output messages."""

    def __init__(self, rich: bool) -> None:
        self._rich = rich  # every rank's prints are shown, as a script's are, but only rank 0's displays
        self._printed: dict[str, int] = {}  # how many lines of each display that redraws itself
        self._bar = ""

    def show(self, kind: str, content: dict[str, Any]) -> None:
        """Print one message of the Jupyter protocol."""
        if kind == "stream":
            self._draw("")
            print(content["text"], end="", file=sys.stderr if content["name"] == "stderr" else sys.stdout, flush=True)
        elif self._rich and kind in ("display_data", "update_display_data", "execute_result"):
            self._display(content["data"], (content.get("transient") or {}).get("display_id"))

    def _display(self, data: dict[str, Any], display_id: str | None) -> None:
        """Print a display as text. Of one that is updated, such as the table of epochs, print only the new lines."""
        text = data.get("text/plain", "")
        html = data.get("text/html", data.get("text/markdown"))
        lines = [] if text.startswith("<IPython.") else text.splitlines()
        bars: list[str] = []
        if html is not None and (display_id or not lines):
            page = _HtmlText(html)
            lines = page.lines()
            bars = page.bars
        if display_id:
            seen = self._printed.get(display_id, 0)
            self._printed[display_id] = max(seen, len(lines))
            lines = lines[seen:]
        for line in lines:
            self._draw("")
            print(line, flush=True)
        self._draw("  ".join(filter(None, bars)))

    def _draw(self, bar: str) -> None:
        """Replace the progress bar on the terminal's last line."""
        bar = bar[: shutil.get_terminal_size().columns - 1]
        if bar != self._bar and sys.stdout.isatty():
            print(f"\r{' ' * len(self._bar)}\r{bar}", end="", flush=True)
            self._bar = bar
