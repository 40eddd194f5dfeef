"""Drawing boxes as SVG. There is no style sheet, which a notebook would apply to its whole page."""

from xml.etree.ElementTree import Element, SubElement, tostring

from rich.cells import cell_len

from roundtrip.api.picture.boxes import Box
from roundtrip.api.picture.layout import ROW_GAP, Layout, Slot, lay_out
from roundtrip.text import printable

# In a monospaced font a text's width is known without measuring it.
_FONT, _FONT_SIZE, _CELL, _LINE = "Menlo, Consolas, 'DejaVu Sans Mono', monospace", 12, 7.25, 16
_PAD, _MARGIN, _HEADER, _STACK = 8, 14, 26, 4
_LONGEST_TEXT = 64
_INK, _FAINT, _WIRE, _REPEAT = "#1f2933", "#52606d", "#7b8794", "#b42318"
# Fill and outline.
_COLOURS = {
    "weighted": ("#e0edff", "#6b9be0"),
    "layer": ("#ffffff", "#9aa5b1"),
    "operation": ("#fff6dc", "#dcb957"),
    "value": ("#ece4ff", "#9d86dd"),
    "activation": ("#dcf5e3", "#62b57c"),
}
_MODULE_FILLS, _MODULE_OUTLINE = ("#ffffff", "#f3f5f8"), "#c3ccd6"

# A line of text is runs, each with its SVG attributes.
Line = list[tuple[str, dict[str, str]]]


def draw(root: Box) -> str:
    drawing = _Drawing()
    width, height = (side + 2 * _PAD for side in drawing.measure(root))
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", role="img", viewBox=f"0 0 {width:g} {height:g}")
    _set(svg, width=width, height=height, font_family=_FONT, font_size=_FONT_SIZE, fill=_INK)
    _add(svg, "rect", width=width, height=height, fill="#ffffff")
    drawing.box(svg, root, _PAD, _PAD, 0)
    return tostring(svg, encoding="unicode")


class _Drawing:
    def __init__(self) -> None:
        self.sizes: dict[Box, tuple[float, float]] = {}
        self.layouts: dict[Box, Layout] = {}

    def measure(self, box: Box) -> tuple[float, float]:
        lines = _lines(box)
        width = max(map(_width, lines), default=0) + 2 * _PAD
        height: float = len(lines) * _LINE + _PAD
        if box.kind == "port":
            width, height = 0, 0
        elif box.inside:
            for inner in box.inside:
                self.measure(inner)
            layout = self.layouts[box] = lay_out(box.inside, self.sizes)
            width, height = max(width, layout.width + 2 * _MARGIN), _HEADER + layout.height + _foot(box)
        elif box.activation:
            width, height = max(width, _width(_activation(box)) + 2 * _PAD), height + _LINE + 2
        self.sizes[box] = width, height
        return width, height

    def box(self, parent: Element, box: Box, x: float, y: float, depth: int) -> None:
        width, height = self.sizes[box]
        group = _add(parent, "g", transform=f"translate({x:.1f} {y:.1f})")
        SubElement(group, "title").text = printable(box.tooltip or box.title or box.name)
        fill, stroke = (_MODULE_FILLS[depth % 2], _MODULE_OUTLINE) if box.inside else _COLOURS[box.kind]
        radius = 12 if box.kind in ("operation", "value") else 5
        for shift in (2 * _STACK, _STACK, 0) if box.repeats > 1 else (0,):
            rectangle = _add(group, "rect", x=shift, y=shift / 2, width=width, height=height)
            _set(rectangle, rx=radius, fill=fill, stroke=stroke)
        for index, line in enumerate(_lines(box)):
            _text(group, line, _PAD if box.inside else (width - _width(line)) / 2, (index + 1) * _LINE)
        if box.inside:
            self._inside(group, box, depth)
        elif box.activation:
            fill, stroke = _COLOURS["activation"]
            top = height - _LINE - 2
            _add(group, "rect", y=top, width=width, height=_LINE + 2, rx=radius, fill=fill, stroke=stroke)
            _text(group, _activation(box), (width - _width(_activation(box))) / 2, height - 5)

    def _inside(self, parent: Element, box: Box, depth: int) -> None:
        layout = self.layouts[box]
        group = _add(
            parent, "g", transform=f"translate({(self.sizes[box][0] - layout.width) / 2:.1f} {_HEADER})"
        )
        slots = [slot for row in layout.rows for slot in row]
        wires = "".join(_wire(slot, lower) for slot in slots for lower in slot.below)
        _add(group, "path", d=wires, fill="none", stroke=_WIRE, stroke_width=1.2)
        for slot in slots:
            if slot.box and slot.box.kind == "port":
                _add(group, "circle", cx=slot.x, cy=slot.top, r=2.5, fill=_WIRE)
            elif slot.box:
                self.box(group, slot.box, slot.x - slot.width / 2, slot.top, depth + 1)
                heads = "".join(f"M{_entry(upper, slot):.1f} {slot.top:g}l-3-6h6z" for upper in slot.above)
                _add(group, "path", d=heads, fill=_WIRE)


def _foot(box: Box) -> float:
    return 0 if box.inside[-1].kind == "port" else _MARGIN


def _entry(upper: Slot, lower: Slot) -> float:
    """Several lines enter a box side by side, in the order that keeps them from crossing."""
    count, place = len(lower.above), sum(other.x < upper.x for other in lower.above)
    return lower.x + (place - (count - 1) / 2) * min(16, lower.width / (count + 1))


def _wire(upper: Slot, lower: Slot) -> str:
    x, turn, end = _entry(upper, lower), lower.top - ROW_GAP, lower.top - 4
    middle = (turn + end) / 2
    start = f"M{upper.x:.1f} {upper.top + upper.height:g}V{turn:g}"
    return f"{start}C{upper.x:.1f} {middle + 3:g} {x:.1f} {middle - 3:g} {x:.1f} {end:g}V{lower.top:g}"


def _lines(box: Box) -> list[Line]:
    repeats = f"\N{MULTIPLICATION SIGN}{box.repeats}" if box.repeats > 1 else ""
    bold = {"font-weight": "bold"}
    heading: Line = [(box.name, bold), (box.title, {}), (repeats, bold | {"fill": _REPEAT})]
    detail: Line = [(box.detail, {"fill": _FAINT})]
    lines = [heading + detail] if box.inside else [heading, detail]
    return [runs for line in lines if (runs := [(_shorten(text), style) for text, style in line if text])]


def _activation(box: Box) -> Line:
    return [(_shorten(box.activation), {})]


def _shorten(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"


def _width(line: Line) -> float:
    return round(_CELL * cell_len(" ".join(text for text, _ in line)))


def _text(parent: Element, line: Line, x: float, y: float) -> None:
    element = _add(parent, "text", x=x, y=y)
    for text, style in line:
        run = SubElement(element, "tspan", style)
        run.text, run.tail = text, " "


def _add(parent: Element, tag: str, **attributes: str | float) -> Element:
    return _set(SubElement(parent, tag), **attributes)


def _set(element: Element, **attributes: str | float) -> Element:
    for name, value in attributes.items():
        element.set(name.replace("_", "-"), value if isinstance(value, str) else f"{round(value, 1):g}")
    return element
