"""What the launch of any kernel needs, if its epilogue has reductions. See lines.cuh."""

from ...core.views import K, M, N, Shape, Views
from ...steps.epilogue import Epilogue
from ...steps.reductions import INDICES
from ..common.launch import Accesses, Launch, access, arrays
from ..common.source import Template, Value, template

PARAMETER = template("WithParts", "Args")


def reducing(epilogue: Epilogue, views: Views, base: Value = "Epilogue") -> Template:
    """What stands for `base` in the source."""
    reduced = [x.role for x in epilogue.reductions]
    stores = [x.args[0] for x in epilogue.program if x.name == "store"]
    whole = template("ArrayList", *[role.upper() for role in stores if role not in reduced])
    reductions = [
        template("Reduction", kind.upper(), axis - M, width, *arrays(views, role, other, INDICES))
        for role, kind, axis, other, width in epilogue.reductions
    ]
    return template("Reducing", base, whole, *reductions)


def reduced_accesses(epilogue: Epilogue, views: Views) -> Accesses:
    """Of the arrays that reductions name. That of a matrix has the alignment of its dense rows."""
    found = {role: access(views[role]) for x in epilogue.reductions for role in x.roles}
    for x in epilogue.reductions:
        if x.kind == "matmul" and x.width > 1:
            found[x.other] = access(views[x.other], K, x.width, coarse=True)._replace(
                mode="STRIDED"
            )
    return found


def with_parts(found: Launch, epilogue: Epilogue, views: Views, span: int, unit: int = 1) -> Launch:
    """With the rest of its parameter."""
    extents: Shape = 0, 0
    for x in epilogue.reductions:
        if x.kind == "take" and (blocks := views[x.other].blocks):
            extents = (extents[0], blocks[N]) if x.axis == N else (blocks[M], extents[1])
    source = found.source._replace(parameter=PARAMETER)
    return found._replace(source=source, words=[*found.words, span, unit, *extents])
