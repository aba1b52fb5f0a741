"""The part of a picture that a sample shows, and whether it is mirrored."""

import math
from typing import Any, NamedTuple

from numpy.typing import NDArray

from harness.loading.media.orientation import Orientation


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    def cut(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return a view of this part of a picture."""
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]

    def as_stored(self, orientation: Orientation, height: int, width: int) -> "Box":
        """Return where this box of an upright picture of that size lies in the stored picture."""
        top = height - self.top - self.height if Orientation.FLIP_Y in orientation else self.top
        left = width - self.left - self.width if Orientation.FLIP_X in orientation else self.left
        if Orientation.TRANSPOSE in orientation:
            return Box(left, top, self.width, self.height)
        return Box(top, left, self.height, self.width)


class View(NamedTuple):
    """A square crop and a flip, drawn before the picture's size is known. All are shares of 1."""

    side: float = 0  # of the picture's short side; 0 for no crop, unless there is an `area`
    area: float = 0  # of the picture
    down: float = 0.5  # of the room that the crop leaves
    across: float = 0.5
    flip: bool = False

    @property
    def crops(self) -> bool:
        return bool(self.side or self.area)

    def box(self, height: int, width: int, multiple: int = 1) -> Box:
        """Return the crop of an upright picture, with its numbers rounded to this multiple."""
        if not self.crops:
            return Box(0, 0, height, width)
        short = min(height, width)
        multiple = min(multiple, short)
        wanted = self.side * short + math.sqrt(self.area * height * width)
        side = min(max(1, math.floor(wanted / multiple + 0.5)), short // multiple) * multiple
        top = math.floor(self.down * ((height - side) // multiple + 1)) * multiple
        left = math.floor(self.across * ((width - side) // multiple + 1)) * multiple
        return Box(top, left, side, side)
