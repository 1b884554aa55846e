"""The ways to run the stages of an epilogue function.

Each stage that needs the product may compute it again, and so store nothing of it. Or z is kept in
scratch, a chunk at a time, and passes run the stages on that.
"""

import itertools
import math
from collections.abc import Sequence

from ..core.dtypes import F32, F64, REAL, DType
from ..core.errors import Refusal, UnsupportedError
from ..core.limits import CHUNK_BYTES
from ..core.views import K, M, N, Scratch, Shape, View, Views, scratch_view, with_entry
from ..functions.values import Graph
from ..kernels import passes
from ..problem.roles import NULL
from ..products.product import Product
from ..products.proposal import Proposal, one_step
from ..products.rewriting import Rewrite, rewriting
from ..steps.epilogue import UP, Epilogue, storing
from ..steps.expressions import Expr, load, nodes_of
from ..steps.packed import parts_of
from ..steps.reductions import Reduction
from ..steps.schedule import Builder, Leg
from ..steps.step import time_of
from .search import Follower, Search, first_of
from .stages import SUMMING, Root, Stage, Stages
from .strategies import GENERAL

KEPT = Leg(GENERAL.name, "kept")
_WINDOWS = {"": ("z_all",), "halves": ("z_left", "z_right"), "alternate": ("z_even", "z_odd")}
_LEAST_CHUNK = 128  # rows or columns; with fewer, a product is much slower than its estimate

Group = list[Root]  # those of one stage


def _passing(shape: Shape, math: DType) -> Product:
    """A product without terms, of which only the epilogue is left."""
    real = F64 if REAL.get(math, math) is F64 else F32
    nothing = View("a", real, (0,) * len(shape))
    views = {"a": nothing, "b": nothing._replace(slot="b")}
    compute = "f64" if real is F64 else "f32"
    return Product(with_entry(shape, K, 0), views, storing(math), compute, (real, real))


def _math(group: Group, least: DType | None) -> DType:
    return passes.math_type(*[root.math(least) for root in group])


def _stepped(view: View, start: int, step: int, columns: int) -> View:
    stride = view.strides[N] * step if columns > 1 else 0
    return view.skip(N, start).restride(with_entry(view.strides, N, stride), view.blocks)


class Phases:
    """`p` is the product that would store z, or None if that is empty."""

    def __init__(
        self, graph: Graph, slots: Views, p: Product | None, solver: Search | Follower
    ) -> None:
        self._stages, self._solver = Stages(graph, slots), solver
        if p:
            self._p, self._z = p.without("out"), p.epilogue.effects[-1].args[1]
            self._take_bias()
        groups: dict[tuple[object, ...], Group] = {}
        for position, (depth, root) in enumerate(self._stages.roots):
            if root.value.axes is None:
                key: tuple[object, ...] = depth, 0, position
            elif self._can_fuse(root):
                key = depth, 1, root.value.split, root.math(self._p.epilogue.math) in REAL
            else:  # so that there is an axis along which to cut it
                key = depth, 2, root.value.split, root.value.dtype in REAL, root.axis or N
            groups.setdefault(key, []).append(root)
        self._groups = [groups[key] for key in sorted(groups)]

    def _take_bias(self) -> None:
        """Under that role, cuBLASLt may fuse it."""
        p = self._p
        if p.ragged in (M, N) or "bias" in p.views or p.epilogue.activation:
            return
        if bias := self._stages.take_bias(len(p.shape)):
            self._p, self._z = p.over(p.shape, p.views | {"bias": bias}), self._z + load("bias")

    def _can_fuse(self, root: Root) -> bool:
        p, split = self._p, root.value.split
        if split and p.epilogue.is_gated:
            return False
        if p.epilogue.math in REAL and root.reduction:
            return root.value.dtype in REAL and root.kind in SUMMING
        if split == "alternate" and "b" in p.schemes:
            blocks = [p.views[role].blocks for role in parts_of("b") if role in p.views]
            return p.is_packed_along_k("b") and all(x[N] == 1 for x in blocks if x)
        return True

    def proposal(self, is_one_call: bool) -> Proposal:
        groups, solver = self._groups, self._solver
        if is_one_call and groups and (len(groups) > 1 or not self._is_fused(groups[0])):
            raise UnsupportedError(Refusal.EPILOGUE, "the function needs more than one call")
        if isinstance(solver, Follower):
            return self._kept_once() if solver.starts_with(KEPT) else self._again()
        proposals, refusals = [], []
        for way in [self._again] if is_one_call else [self._again, self._kept_once]:
            try:
                proposals.append(way())
            except UnsupportedError as error:
                refusals.append(error)
        if not proposals:
            raise refusals[0]
        return first_of(iter(sorted(proposals, key=lambda proposal: proposal.cost)))

    def _is_fused(self, group: Group) -> bool:
        return group[0].value.axes is not None and self._can_fuse(group[0])

    def _again(self) -> Proposal:
        """Each stage computes the product for itself."""
        return self._in_turn([self._alone(group) for group in self._groups])

    def _kept_once(self) -> Proposal:
        """All stages that need z share it, where that is another way than `_again`."""
        groups = self._groups
        places = [i for i, group in enumerate(groups) if group[0].value.axes is not None]
        shared = groups[places[0] : places[-1] + 1] if places else []
        is_awkward = any(self._is_fused(x) and x[0].value.split == "alternate" for x in shared)
        if len(places) != len(shared) or (len(shared) < 2 and not is_awkward):
            raise UnsupportedError(Refusal.EPILOGUE, "z cannot be kept for all its uses")
        before, after = (
            map(self._alone, x) for x in (groups[: places[0]], groups[places[-1] + 1 :])
        )
        return self._in_turn([*before, self._kept(shared, True), *after], KEPT)

    def _in_turn(self, parts: Sequence[Proposal], leg: Leg | None = None) -> Proposal:
        roots = [root for _, root in self._stages.roots]
        slots = [view.slot for root in roots for view in (root.target, root.values) if view]

        def build(builder: Builder) -> None:
            count = len(builder.reasons)
            if leg:
                builder.reasons.append((leg, "z is kept in chunks for all its uses"))
            builder.reserve([slot for slot in slots if isinstance(slot, Scratch)])
            for part in parts:
                builder.attempt(part.build)
            if len(builder.reasons) == count:
                builder.reasons.append((Leg(GENERAL.name, ""), "only passes are left"))

        return Proposal(sum([part.cost for part in parts]), build)

    def _alone(self, group: Group) -> Proposal:
        (root, *_), stages = group, self._stages
        if root.value.axes is None:
            shape = [1] * max(3, len(root.axes) + 1)
            for axis, extent in zip(root.axes, root.value.shape, strict=True):
                shape[axis or K] = extent
            stage = stages.stage(group, _passing(tuple(shape), _math(group, None)), (), F32)
        elif self._can_fuse(root):
            stage = self._fused(group)
        else:
            return self._kept([group], False)
        p = stage.product
        return self._after([stage], self._solve(p.coalesced().row_major()))

    def _solve(self, p: Product) -> Proposal:
        if p.shape[K] or p.epilogue.reductions or p.is_irregular:
            return self._solver.solve(p)
        return one_step(passes.finishing(p, None), self._solver.machine)

    def _after(self, stages: Sequence[Stage], proposal: Proposal) -> Proposal:
        """With the copies that these stages need."""
        copies = [step for stage in stages for step in stage.copies]

        def build(builder: Builder) -> None:
            builder.add(*copies)
            proposal.build(builder)

        return Proposal(proposal.cost + time_of(copies, self._solver.machine), build)

    def _fused(self, group: Group) -> Stage:
        """Halves, and alternate columns, are those of a gate."""
        p, z, split = self._p, self._z, group[0].value.split
        views, math = dict(p.views), _math(group, p.epilogue.math)
        if split == "alternate":
            loads = [x.args[0] for x in nodes_of([z]) if x.name == "load"]
            for role in {*parts_of("b"), *loads} & views.keys():
                views[role], views[role + UP] = (
                    _stepped(views[role], i, 2, p.shape[N] // 2) for i in (0, 1)
                )
        p = p._replace(views=views, epilogue=storing(math))
        z = Expr("grouped", z) if p.ragged in (M, N) else z
        return self._stages.stage(
            group, p, [Expr("first", z), Expr("second", z)] if split else [z], math
        )

    def _kept(self, groups: Sequence[Group], is_optional: bool) -> Proposal:
        """z goes to scratch, and passes read it. All their views are cut into chunks as one."""
        p, wide = self._p, self._p.epilogue.math
        shape, splits = p.out_shape, [group[0].value.split for group in groups]
        stages, views = [], dict(p.views)
        whole = [N] * any(splits)  # the axes that no chunk may cut
        for i, (group, split) in enumerate(zip(groups, splits, strict=True)):
            base = _passing(with_entry(shape, N, shape[N] // (1 + bool(split))), _math(group, None))
            z = [Expr("load", role, wide) for role in _WINDOWS[split]]
            stages.append(self._stages.stage(group, base, z, wide))
            views |= {
                f"{role} {i}": view
                for role, view in stages[-1].product.views.items()
                if role not in base.views
            }
            whole += [x.axis for x in stages[-1].product.epilogue.reductions]
        whole += _torn_axes(views, len(shape))
        # A product is not cut along the axis of a reduction.
        views[NULL] = View(NULL, wide, (0,) * len(shape))
        marks = tuple([Reduction(NULL, "sum", axis) for axis in whole])
        joint = p._replace(views=views, epilogue=Epilogue(wide, p.epilogue.effects, marks))
        least = [
            min(n, _LEAST_CHUNK if axis >= M else 1) if joint.may_cut(axis) else n
            for axis, n in enumerate(shape[:K], -len(shape))
        ]
        is_late = any(stage.copies for stage in stages[1:])
        if is_optional and (
            is_late or p.batch_invariant or wide.nbytes(math.prod(least)) > CHUNK_BYTES
        ):
            raise UnsupportedError(Refusal.EPILOGUE, "z cannot be kept for all its uses")

        def prepare(chunk: Product) -> Rewrite:
            extents = chunk.out_shape
            z = scratch_view("z", wide, extents, range(len(extents) - 1))
            own = {role: chunk.views[role] for role in p.views} | {"out": z}
            cores = [p._replace(shape=chunk.shape, views=own, epilogue=storing(wide, self._z))]
            for i, (stage, split) in enumerate(zip(stages, splits, strict=True)):
                columns, q = extents[N] // (1 + bool(split)), stage.product
                own = {role: chunk.views.get(f"{role} {i}", view) for role, view in q.views.items()}
                starts, step = ((0, 1), 2) if split == "alternate" else ((0, columns), 1)
                own |= {
                    role: _stepped(z, start, step, columns)
                    for role, start in zip(_WINDOWS[split], starts, strict=False)
                }
                cores.append(q.over((*extents[:N], columns, 0), own))
            return Rewrite([], [core.coalesced() for core in cores])

        return self._after(stages, rewriting(joint, prepare, self._solve, self._solver.machine))


def _torn_axes(views: Views, rank: int) -> list[int]:
    """Those along which the views of one array differ, so that a chunk needs all of it."""
    return [
        axis
        for axis in range(-rank, K)
        for x, y in itertools.combinations(views.values(), 2)
        if x.slot == y.slot and x.strides[axis] != y.strides[axis]
    ]
