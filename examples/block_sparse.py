"""Two block-sparse tensors that conserve a charge, contracted as a tensor network would.

python block_sparse.py [numpy | cupy | torch | jax]
"""

import itertools

import numpy as np
from libraries import check, xp

import blasplan as bp

# The states of a bond and of a site, by their charge.
BOND = {-4: 1, -3: 4, -2: 11, -1: 23, 0: 30, 1: 21, 2: 9, 3: 3, 4: 1}
SITE = {-1: 1, 0: 2, 1: 1}
rng = np.random.default_rng(0)


def random_tensor() -> dict[tuple[int, int, int], np.ndarray]:
    """A[left, site, right] has a block only where the charges add up: left + site = right."""
    charges = [(q, s, q + s) for q, s in itertools.product(BOND, SITE) if q + s in BOND]
    return {(q, s, r): rng.normal(size=(BOND[q], SITE[s], BOND[r])) for q, s, r in charges}


def dense(blocks: dict[tuple[int, ...], object], *legs: dict[int, int]) -> np.ndarray:
    whole = np.zeros([sum(leg.values()) for leg in legs])
    for charges, block in blocks.items():
        starts = [
            sum(n for q, n in leg.items() if q < x) for leg, x in zip(legs, charges, strict=True)
        ]
        cuts = [slice(i, i + n) for i, n in zip(starts, block.shape, strict=True)]
        whole[tuple(cuts)] = block.tolist()
    return whole


first, second = random_tensor(), random_tensor()
left = {key: xp.asarray(x.reshape(-1, x.shape[2])) for key, x in first.items()}
right = {key: xp.asarray(x.reshape(len(x), -1)) for key, x in second.items()}

# theta[l, s, t, r] = sum over m of A[l, s, m] B[m, t, r]: one product for each pair that meets.
pairs = [(i, j) for i, j in itertools.product(left, right) if i[2] == j[0]]
products = bp.grouped_matmul([left[i] for i, _ in pairs], [right[j] for _, j in pairs])
theta = {
    (q, s, t, r): x.reshape(BOND[q], SITE[s], SITE[t], BOND[r])
    for ((q, s, _), (_, t, r)), x in zip(pairs, products, strict=True)
}
print(f"{len(pairs)} products of {len({x.shape for x in products})} shapes, in one call")

expected = np.tensordot(dense(first, BOND, SITE, BOND), dense(second, BOND, SITE, BOND), 1)
check(dense(theta, BOND, SITE, SITE, BOND), expected)
