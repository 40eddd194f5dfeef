"""The bar chart of docs/performance.md."""

from html import escape

_LEFT, _WIDTH, _ROW = 170, 420, 30


def chart(sections):
    """`sections` maps a title to each case's seconds for us and for the fastest peer."""
    parts, y = [], 0
    for title, times in sections.items():
        scale = _WIDTH / max(max(pair) for pair in times.values())
        parts.append(f'<text x="10" y="{y + 24}" font-weight="bold">{escape(title)}</text>')
        y += 36
        for name, (ours, theirs) in times.items():
            parts.append(f'<text x="{_LEFT - 8}" y="{y + 16}" text-anchor="end">{escape(name)}</text>')
            for top, seconds, colour in ((y, ours, "#1f6feb"), (y + 12, theirs, "#b1b8c0")):
                width = max(seconds * scale, 1)
                parts.append(f'<rect x="{_LEFT}" y="{top}" width="{width:.0f}" height="11" fill="{colour}"/>')
                parts.append(
                    f'<text x="{_LEFT + width + 4:.0f}" y="{top + 10}" font-size="10">{seconds:.2f} s</text>'
                )
            y += _ROW
    size = f'width="{_LEFT + _WIDTH + 60}" height="{y + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
