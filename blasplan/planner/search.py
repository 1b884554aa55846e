"""Asking the strategies: all that may serve, to rank their proposals, or those on a known route."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

from ..core.errors import Refusal, UnsupportedError
from ..core.views import K
from ..products.product import Product
from ..products.proposal import Bound, Context, Offers, Proposal, Strategy
from ..steps.machine import Machine
from ..steps.schedule import Builder, Leg, Route
from .strategies import ORDERED, REDUCE, STRATEGIES


def _takes_plain(strategy: Strategy) -> bool:
    return strategy.takes_plain or not strategy.quantized


_IRREGULAR = [strategy for strategy in STRATEGIES.values() if strategy.irregular]
_REGULAR = [strategy for strategy in STRATEGIES.values() if strategy.irregular != "only"]
_REGULAR.remove(REDUCE)
_QUANTIZED = [strategy for strategy in _REGULAR if strategy.quantized]
_PLAIN = [strategy for strategy in _REGULAR if _takes_plain(strategy)]
_FOLLOWING = {strategy.name: _PLAIN[i + 1 :] for i, strategy in enumerate(_PLAIN)}


def first_of(proposals: Iterator[Proposal]) -> Proposal:
    """The first proposal, falling back on the next whenever the engine refuses one."""
    best = next(proposals)

    def build(builder: Builder) -> None:
        refusals = []
        for proposal in itertools.chain([best], proposals):
            try:
                return builder.attempt(proposal.build)
            except UnsupportedError as error:
                refusals.append(error.args)
        # A limit that the caller set is the cause that the caller can do something about.
        raise UnsupportedError(*min(refusals, key=lambda x: x[0] is not Refusal.WORKSPACE))

    return Proposal(best.cost, build, *best[2:])


def _seeing(p: Product, strategies: Sequence[Strategy]) -> list[Strategy]:
    """Those that may see `p`, so that packed bytes are never read as numbers, and no output is left
    unwritten."""
    has_terms, reduces = p.shape[K] > 0, p.reduces
    if p.has_sums or p.has_mask:
        strategies = [s for s in strategies if s.leads_to_cublaslt and has_terms]
    if reduces:
        strategies = [s for s in strategies if s.reduces == reduces]
    if p.is_irregular:
        strategies = [s for s in strategies if s.irregular or s is REDUCE]
    if not p.is_plain:
        return [s for s in strategies if s.quantized or s is REDUCE]
    return [s for s in strategies if _takes_plain(s) and (has_terms or s.is_general or s is REDUCE)]


def _leads_to(pin: Strategy, strategy: Strategy, p: Product) -> bool:
    """Whether a product may go through `strategy`, to reach `pin` in a plainer form."""
    if strategy.irregular == "only":
        return strategy.hands_on and strategy is not pin and not pin.is_one_call
    if pin.quantized:
        return strategy is not pin and strategy.quantized == "result" and "out" in p.schemes
    return strategy.hands_on and (strategy.adds_no_step or not pin.is_one_call)


def _for_irregular(p: Product, pin: Strategy | None) -> list[Strategy]:
    if pin is None or (p.is_plain and p.shape[K] == 0):
        return _IRREGULAR
    if not pin.irregular and (p.ragged or p.batch_invariant or pin.is_one_call):
        causes = {"offsets": p.ragged, "batch_invariant": p.batch_invariant, "a_index": p.gathered}
        name = next((name for name, is_given in causes.items() if is_given), "gated")
        raise UnsupportedError(Refusal.SHAPE, f"it does not take {name}")
    return [pin, *(strategy for strategy in _IRREGULAR if _leads_to(pin, strategy, p))]


def _noted(strategy: Strategy, proposal: Proposal, builder: Builder) -> None:
    builder.reasons.append((Leg(strategy.name, proposal.variant), proposal.why))
    proposal.build(builder)


class _Ranking:
    """Best-first search. A strategy that gives a bound waits in line at that cost, so the order is
    the same as if it had made all its proposals. Of two that cost the same, the earlier turn wins.
    """

    def __init__(self, heeds_bounds: bool) -> None:
        self._heeds_bounds = heeds_bounds
        self._heap: list[tuple[float, int, int, Proposal | Offers]] = []
        self._count = itertools.count()
        self.has_proposed = False
        self.refusals: dict[int, tuple[Refusal, str]] = {}  # by turn

    def take(self, turn: int, offers: Offers) -> Proposal | None:
        """One strategy's proposals, up to its next bound. It returns the last."""
        last = None
        try:
            for offer in offers:
                if isinstance(offer, Proposal):
                    heapq.heappush(self._heap, (offer.cost, turn, next(self._count), offer))
                    last, self.has_proposed = offer, True
                elif self._heeds_bounds:
                    heapq.heappush(self._heap, (offer.cost, turn, next(self._count), offers))
                    break
        except UnsupportedError as error:
            self.refusals[turn] = error.args
        return last

    def drain(self) -> Iterator[Proposal]:
        while self._heap:
            _, turn, _, cheapest = heapq.heappop(self._heap)
            if isinstance(cheapest, Proposal):
                yield cheapest
            else:
                self.take(turn, cheapest)


class Search:
    """One search for a way to do a product, with one strategy pinned or none."""

    def __init__(
        self, machine: Machine, pin: Strategy | None = None, variant: str | None = None
    ) -> None:
        self.machine, self._pin, self._variant = machine, pin, variant
        self.variants: dict[str, Proposal] = {}  # what the pinned strategy proposed

    def solve(self, p: Product, without: Strategy | None = None) -> Proposal:
        plain = [s for s in _PLAIN if s is not without] if without else _PLAIN
        return self._solve(p, plain, self._pin)

    def _solve(self, p: Product, plain: Sequence[Strategy], pin: Strategy | None) -> Proposal:
        return first_of(self._ranked(p, self._eligible(p, plain, pin), pin))

    def _eligible(
        self, p: Product, plain: Sequence[Strategy], pin: Strategy | None
    ) -> list[Strategy]:
        asked: Sequence[Strategy]
        if p.reduces == "whole" and pin and pin.is_one_call:
            raise UnsupportedError(Refusal.EPILOGUE, "cuBLASLt fuses no reduction")
        if p.reduces == "whole" or pin is REDUCE:
            asked = [REDUCE]
        elif p.is_irregular:
            asked = _for_irregular(p, pin)
        elif not p.is_plain:
            asked = [pin, *(s for s in _QUANTIZED if _leads_to(pin, s, p))] if pin else _QUANTIZED
        elif p.shape[K] == 0:
            asked = _PLAIN
        elif pin and not _takes_plain(pin):
            raise UnsupportedError(Refusal.QUANTIZED, "it needs a quantized operand")
        elif not (pin or self.machine.is_gpu) and p.is_gram and p.compute != "i32":
            asked = [ORDERED]  # which mirrors, where BLAS might round the two triangles apart
        else:
            asked = [pin] if pin else plain
        if not self.machine.is_gpu:
            asked = [s for s in asked if s is pin or not s.is_for_gpus]
        return _seeing(p, asked)

    def _ranked(
        self, p: Product, strategies: Sequence[Strategy], pin: Strategy | None
    ) -> Iterator[Proposal]:
        takes_first = bool(pin or p.batch_invariant)
        ranking = _Ranking(heeds_bounds=not takes_first)
        for turn, strategy in enumerate(strategies):
            last = ranking.take(turn, self._ask(strategy, p, pin))
            if last and (last.decisive or takes_first):
                yield from ranking.drain()
        yield from ranking.drain()
        if not ranking.has_proposed:
            refusals = ranking.refusals or {0: (Refusal.SHAPE, "it has nothing to offer here")}
            raise UnsupportedError(*refusals[min(refusals) if pin else max(refusals)])

    def _ask(self, strategy: Strategy, p: Product, pin: Strategy | None) -> Offers:
        pinned = strategy is pin
        following = _FOLLOWING.get(strategy.name, _PLAIN)
        solve = partial(self._solve, plain=following, pin=None if pinned else pin)
        variant = self._variant if pinned else None
        context = Context(self.machine, solve, pinned, variant, pin is not None and not pinned)
        for offer in strategy.propose(p, context):
            if isinstance(offer, Bound):
                yield offer
                continue
            if pinned:
                self.variants.setdefault(offer.variant, offer)
            if variant in (None, offer.variant):
                yield Proposal(offer.cost, partial(_noted, strategy, offer), *offer[2:])


class Follower:
    """Takes a search's place where the route is known. Nothing is estimated, and nothing ranked."""

    def __init__(self, machine: Machine, route: Route) -> None:
        self.machine, self._route = machine._replace(is_estimating=False), route

    def solve(self, p: Product) -> Proposal:
        return Proposal(0, partial(self._build, p))

    def starts_with(self, leg: Leg) -> bool:
        return self._route[0] == leg

    def _build(self, p: Product, builder: Builder) -> None:
        for name, variant in self._route[len(builder.reasons) :][:1]:
            if (strategy := STRATEGIES.get(name)) and _seeing(p, [strategy]):
                context = Context(self.machine, self.solve, True, variant)
                for offer in strategy.propose(p, context):
                    if isinstance(offer, Proposal) and offer.variant == variant:
                        return builder.attempt(partial(_noted, strategy, offer))
        raise UnsupportedError(Refusal.SHAPE, "its route does not suit this product")
