"""Where a value's elements lie along the axes of a loop, whatever views it went through."""

from ..core.views import Shape
from .values import Place, Value

Places = tuple[Place, ...]  # for each axis of a value, along which axis of the loop it runs


def broadcast(shape: Shape, places: Places) -> Places:
    """Those of an operand with this shape."""
    own = zip(shape, places[len(places) - len(shape) :], strict=True)
    return tuple([Place(None) if extent == 1 else place for extent, place in own])


def through(view: Value, places: Places) -> Places:
    """Those of a view's operand."""
    found = []
    for own, start, step in view.parameter:
        axis, first, stride = Place(None) if own is None else places[own]
        found.append(Place(axis, start + step * first, 1 if axis is None else step * stride))
    return tuple(found)
