"""A number or constant in a file that has more than one meaning at other sizes."""

from dataclasses import dataclass
from typing import Any

from roundtrip.edit.sizes.expression import Size, constant
from roundtrip.ir.graph import leaves

KEEP, FOLLOW, SCALE = "keep", "follow", "scale"


@dataclass
class Ambiguity:
    # As the user names it in `decide`, and the same without its place in the model.
    name: str
    subject: str
    # What each choice puts in the number's place, and the one that was taken.
    readings: dict[str, Any]
    taken: str
    # Whether the first reading is the usual one, and is taken without asking.
    is_presumed: bool = False
    # Readings that the user has to confirm, even if no other fits the shapes.
    unprovable: tuple[str, ...] = ()
    shapes_depend: bool = True

    def outcome(self, label: str) -> list[Any]:
        """Equal for readings that make the same model."""
        found = leaves([self.readings[label]], object)
        return [(x.at if x.formula else x.new) if type(x) is Size else x for x in found]

    def offer(self, label: str) -> str:
        found = leaves([self.readings[label]], object)
        sizes = [constant(x) for x in found if type(x) in (int, float, Size)]
        if not sizes or len(sizes) < len(found) or any(size.formula for size in sizes):
            return f'"{label}"'
        return f'"{label}" ({", ".join(f"{size.new:g}" for size in sizes)})'


def distinct(readings: list[tuple[str, Any]]) -> dict[str, Any]:
    """Each reading once. Further ones with the same label are numbered."""
    found: dict[str, Any] = {}
    seen = []
    for label, reading in readings:
        key = [x.at if type(x) is Size else (x,) * 3 for x in leaves([reading], object)]
        if key not in seen:
            seen.append(key)
            count = sum(other.partition(" ")[0] == label for other in found)
            found[f"{label} {count + 1}" if count else label] = reading
    return found
