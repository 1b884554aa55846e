"""The ways to run the stages of an epilogue function.

    again     Each stage that needs the product computes it, and so stores nothing of it.
    kept      z goes to scratch once, a chunk at a time, and passes run the stages on that.
    alike     Each stage has z put there anew, by the same steps, and so sees the same bits.
    scaled    A pass makes `alpha` of the function's first factor, and cuBLASLt can fuse the rest.

A stage that does not need the product is one with K = 0.
"""

import itertools
import math
from collections.abc import Sequence

from ...core.dtypes import F32, F64, REAL, DType
from ...core.errors import Refusal, UnsupportedError
from ...core.limits import CHUNK_BYTES
from ...core.views import K, M, N, Scratch, Shape, View, Views, scratch_view, with_entry
from ...functions.values import Graph
from ...kernels import passes
from ...problem.roles import NULL
from ...products.product import Product
from ...products.proposal import Proposal, Strategy, one_step
from ...products.rewriting import Rewrite, rewriting
from ...steps.epilogue import UP, Epilogue, storing, with_terms
from ...steps.expressions import ACCUMULATOR, Expr, load, nodes_of
from ...steps.packed import parts_of
from ...steps.reductions import Reduction
from ...steps.schedule import Builder, Leg
from ...steps.step import Step, time_of
from ..search import Follower, Search, first_of
from ..strategies import GENERAL, REDUCE
from .roots import Root, Roots
from .stages import Stage, stage_of

WAYS = "again", "kept", "scaled"  # among which the estimate or a tuner chooses
_FOR_ONE_Z = "kept", "alike", "again"  # of which the first that suits is taken
_WINDOWS = {"": ("z_all",), "halves": ("z_left", "z_right"), "alternate": ("z_even", "z_odd")}
_LEAST_CHUNK = 128  # rows or columns; with fewer, a product is much slower than its estimate
_ALPHA = Expr("scalar", "alpha")
_COPIES = 16  # of an epilogue's code, in a GEMM

Group = list[Root]  # those of one stage


def proposal_for(
    graph: Graph,
    slots: Views,
    p: Product | None,
    solver: Search | Follower,
    pin: Strategy | None,
    way: str | None,
) -> Proposal:
    """`p` is the product that would store z, or None if that is empty."""
    needs_one_z = Roots(graph, slots).needs_one_z
    ways = [*_FOR_ONE_Z] if needs_one_z else [way] if way in WAYS else [*WAYS]
    if isinstance(solver, Follower):
        ways = [x for x in ways if solver.starts_with(Leg(GENERAL.name, x))] or ["again"]
    proposals, refusals = list[Proposal](), []
    for name in ways:
        if needs_one_z and proposals:
            break
        try:
            proposals.append(getattr(_Phases(Roots(graph, slots), p, solver, pin), name)())
        except UnsupportedError as error:
            refusals.append(error.args)
    if not proposals:
        raise UnsupportedError(*refusals[0])
    return first_of(iter(sorted(proposals, key=lambda proposal: proposal.cost)))


def _unsuited() -> UnsupportedError:
    return UnsupportedError(Refusal.EPILOGUE, "the function cannot be done this way")


def _passing(shape: Shape, math: DType) -> Product:
    """A product without terms, of which only the epilogue is left."""
    real, compute = (F64, "f64") if REAL.get(math, math) is F64 else (F32, "f32")
    views = {role: View(role, real, (0,) * len(shape)) for role in "ab"}
    return Product(with_entry(shape, K, 0), views, storing(math), compute, (real, real))


def _math(group: Group, least: DType | None = None) -> DType:
    return passes.math_type(*[root.math(least) for root in group])


def _stepped(view: View, start: int, step: int, columns: int) -> View:
    stride = view.strides[N] * step if columns > 1 else 0
    return view.skip(N, start).restride(with_entry(view.strides, N, stride), view.blocks)


def _torn_axes(views: Views) -> list[int]:
    """Those along which two views of one array differ, so that a chunk needs all of it."""
    pairs = [(x, y) for x, y in itertools.combinations(views.values(), 2) if x.slot == y.slot]
    return [i for x, y in pairs for i in range(-len(x.strides), K) if x.strides[i] != y.strides[i]]


class _Phases:
    def __init__(
        self, roots: Roots, p: Product | None, solver: Search | Follower, pin: Strategy | None
    ) -> None:
        self._roots, self._solver, self._pin = roots, solver, pin
        self._is_one_call = pin is not None and pin.is_one_call
        self._p = p.without("out") if p else _passing((1, 1, 0), F32)  # which no root then needs
        self._z: Expr = self._p.epilogue.effects[-1].args[1]

    def again(self) -> Proposal:
        groups = self._groups()
        if self._is_one_call and groups and (groups[1:] or not self._can_fuse(groups[0][0])):
            raise UnsupportedError(Refusal.EPILOGUE, "the function needs more than one call")
        return self._in_turn([self._alone(group) for group in groups])

    def kept(self) -> Proposal:
        """Only where several stages share z, or a kernel would read `b` at twice its stride."""
        groups = self._groups()
        places = [i for i, group in enumerate(groups) if group[0].has_z]
        if not places or self._is_one_call or self._p.batch_invariant:
            raise _unsuited()
        before, shared, after = (
            groups[: places[0]],
            groups[places[0] : places[-1] + 1],
            groups[places[-1] + 1 :],
        )
        first = shared[0][0]
        is_awkward = first.value.split == "alternate" and self._can_fuse(first)
        if len(shared) > len(places) or not (shared[1:] or is_awkward):
            raise _unsuited()
        parts = [
            *map(self._alone, before),
            self._on_scratch(shared, True),
            *map(self._alone, after),
        ]
        return self._in_turn(parts, "kept", "z is kept in chunks for all its uses")

    def alike(self) -> Proposal:
        """No chunk cuts an axis that any stage needs whole, so all have the same chunks."""
        groups = self._groups()
        if self._is_one_call or self._p.batch_invariant:
            raise _unsuited()
        roots = [root for group in groups for root in group if root.has_z]
        whole = [x.axis for x in roots if x.axis] + [N for x in roots if x.value.split]
        parts = [
            self._on_scratch([x], True, whole) if x[0].has_z else self._alone(x) for x in groups
        ]
        return self._in_turn(parts, "alike", "each use of z gets the same bits, in chunks")

    def scaled(self) -> Proposal:
        p, wide = self._p, self._p.epilogue.math
        is_bare = self._z is Expr("scale", ACCUMULATOR, _ALPHA) and p.ragged not in (M, N)
        if not is_bare or p.compute in ("f16", "i32") or p.batch_invariant:
            raise _unsuited()
        if not (found := self._roots.take_factor()):
            raise _unsuited()
        name, number = found
        alpha = scratch_view("alpha", wide, (), ())
        stage = stage_of([Root(number, alpha)], self._roots, _passing((1, 1, 0), wide), dtype=wide)
        value = Expr(name, _ALPHA, stage.product.epilogue.effects[0].args[1])
        step = passes.sweep("stage", (), {"out": alpha}, storing(wide, value))
        self._p = p.over(p.shape, p.views | {"alpha": alpha.restride((0,) * len(p.shape))})
        self._z = Expr("scale", ACCUMULATOR, load("alpha"))
        groups = self._groups()
        if len(groups) != 1 or not self._can_fuse(groups[0][0]):
            raise _unsuited()
        if (stage := self._fused(groups[0])).product.has_function:
            raise _unsuited()
        part = self._after([step], self._solve(stage.product))
        return self._in_turn([part], "scaled", "the function's factor becomes alpha")

    def _take_terms(self) -> None:
        """A residual and a bias get their own roles, under which cuBLASLt may fuse them."""
        p, terms = self._p, dict[str, View]()
        if p.ragged in (M, N) or "bias" in p.views or p.epilogue.activation:
            return
        while found := self._roots.next_term(len(p.shape)):
            total, view = found
            is_matrix = all(view.strides[axis] for axis in (M, N))
            role = "c" if is_matrix and "c" not in p.views | terms else "bias"
            if role in terms:
                break
            self._roots.z, terms[role] = total, view
        self._p = p.over(p.shape, p.views | terms)
        self._z = with_terms(self._z, terms)

    def _groups(self) -> list[Group]:
        """In order."""
        self._take_terms()
        p = self._p
        groups: dict[tuple[object, ...], Group] = {}
        for position, (depth, root) in enumerate(self._roots.ordered):
            if not root.has_z:
                key: tuple[object, ...] = depth, 0, position
            elif self._can_fuse(root):
                key = depth, 1, root.value.split, root.math(p.epilogue.math) in REAL
            else:  # each leaves an axis along which z can be cut
                key = depth, 2, root.value.split, root.value.dtype in REAL, root.axis or N
            groups.setdefault(key, []).append(root)
        return [groups[key] for key in sorted(groups)]

    def _can_fuse(self, root: Root) -> bool:
        p, split = self._p, root.value.split
        if not root.has_z or (split and p.epilogue.is_gated):
            return False
        if p.epilogue.math in REAL and root.reduction and root.value.dtype not in REAL:
            return False  # a kernel reduces in the type of its epilogue
        if split == "alternate" and p.ragged == N:  # whose offsets count both halves
            return False
        if split == "alternate" and "b" in p.schemes:
            blocks = [p.views[role].blocks for role in parts_of("b") if role in p.views]
            return p.is_packed_along_k("b") and all(x[N] == 1 for x in blocks if x)
        return True

    def _solve(self, p: Product) -> Proposal:
        p, solver = p.coalesced().row_major(), self._solver
        if not (p.shape[K] or p.epilogue.reductions or p.is_irregular):
            return one_step(passes.finishing(p, None), solver.machine)
        has_reductions = any(root.reduction for _, root in self._roots.ordered)
        if self._pin is REDUCE and has_reductions and not p.epilogue.reductions:
            solver = Search(solver.machine) if isinstance(solver, Search) else solver
        return solver.solve(p)

    def _after(self, steps: Sequence[Step], proposal: Proposal) -> Proposal:
        def build(builder: Builder) -> None:
            builder.add(*steps)
            proposal.build(builder)

        return Proposal(proposal.cost + time_of(steps, self._solver.machine), build)

    def _in_turn(self, parts: Sequence[Proposal], way: str = "", why: str = "") -> Proposal:
        views = [x for _, root in self._roots.ordered for x in (root.target, root.extremes) if x]

        def build(builder: Builder) -> None:
            if way:
                builder.reasons.append((Leg(GENERAL.name, way), why))
            builder.reserve([x.slot for x in views if isinstance(x.slot, Scratch)])
            for part in parts:
                builder.attempt(part.build)
            if not builder.reasons:
                builder.reasons.append((Leg(GENERAL.name, ""), "no product is left to do"))

        return Proposal(sum([part.cost for part in parts]), build)

    def _alone(self, group: Group) -> Proposal:
        if self._can_fuse(root := group[0]):
            stage = self._fused(group)
            epilogue = stage.product.epilogue
            if epilogue.most_copies < _COPIES and len(epilogue.reduced_axes) < 2:
                return self._on_scratch([group], False)
        elif root.has_z:
            return self._on_scratch([group], False)
        else:
            extents = dict(zip(root.axes, root.value.shape, strict=True))
            shape = tuple([extents.get(axis, 1) for axis in range(-max(3, len(extents) + 1), 0)])
            stage = stage_of(group, self._roots, _passing(shape, _math(group)), dtype=F32)
        return self._after(stage.before, self._solve(stage.product))

    def _fused(self, group: Group) -> Stage:
        """Halves, and alternate columns, are those of a gate."""
        p, z, split = self._p, self._z, group[0].value.split
        views, wide = dict(p.views), _math(group, p.epilogue.math)
        if split == "alternate":
            loads = [x.args[0] for x in nodes_of([z]) if x.name == "load"]
            for role in {*parts_of("b"), *loads} & views.keys():
                both = [_stepped(views[role], start, 2, p.shape[N] // 2) for start in (0, 1)]
                views[role], views[role + UP] = both
        z = Expr("grouped", z) if p.ragged in (M, N) else z
        parts = [Expr("first", z), Expr("second", z)] if split else [z]
        p = p._replace(views=views, epilogue=storing(wide))
        return stage_of(group, self._roots, p, *parts, dtype=wide)

    def _on_scratch(
        self, groups: Sequence[Group], is_optional: bool, uncut: Sequence[int] = ()
    ) -> Proposal:
        """z goes there, and passes read it. All their views are cut into chunks as one."""
        p, wide = self._p, self._p.epilogue.math
        shape, splits = p.out_shape, [group[0].value.split for group in groups]
        stages, views = list[Stage](), dict(p.views)
        for i, (group, split) in enumerate(zip(groups, splits, strict=True)):
            base = _passing(with_entry(shape, N, shape[N] >> bool(split)), _math(group))
            z = [Expr("load", role, wide) for role in _WINDOWS[split]]
            stages.append(stage_of(group, self._roots, base, *z, dtype=wide))
            own = stages[-1].product.without(*base.views).views
            views |= {f"{role} {i}": view for role, view in own.items()}

        # No product is cut along the axis of a reduction, so these stand for the axes to keep.
        whole = [x.axis for stage in stages for x in stage.product.epilogue.reductions]
        whole += [N] * any(splits) + _torn_axes(views) + [*uncut]
        marks = tuple([Reduction(NULL, "sum", axis) for axis in whole])
        views[NULL] = View(NULL, wide, (0,) * len(shape))
        joint = p._replace(views=views, epilogue=Epilogue(wide, p.epilogue.effects, marks))
        lines = 1 if self._roots.needs_one_z else _LEAST_CHUNK
        least = [
            min(extent, lines if axis >= M else 1) if joint.may_cut(axis) else extent
            for axis, extent in enumerate(shape[:K], -len(shape))
        ]
        is_too_large = is_optional and wide.nbytes(math.prod(least)) > CHUNK_BYTES
        if is_too_large or any(stage.before for stage in stages[1:]):
            raise _unsuited()

        def prepare(chunk: Product) -> Rewrite:
            extents = chunk.out_shape
            z = scratch_view("z", wide, extents, range(len(extents) - 1))
            own = {role: chunk.views[role] for role in p.views} | {"out": z}
            cores = [p._replace(shape=chunk.shape, views=own, epilogue=storing(wide, self._z))]
            for i, ((_, q), split) in enumerate(zip(stages, splits, strict=True)):
                columns = extents[N] >> bool(split)
                second, step = (1, 2) if split == "alternate" else (columns, 1)
                own = {role: chunk.views.get(f"{role} {i}", x) for role, x in q.views.items()}
                for role, start in zip(_WINDOWS[split], (0, second), strict=False):
                    own[role] = _stepped(z, start, step, columns)
                cores.append(q.over((*extents[:N], columns, 0), own))
            return Rewrite([], cores)

        return self._after(
            stages[0].before, rewriting(joint, prepare, self._solve, self._solver.machine)
        )
