"""Stiffness matrices for heat conduction in a square, on bilinear elements of uneven shape.

python finite_elements.py [numpy | cupy | torch | jax]
"""

import numpy as np
from libraries import check, xp

import blasplan as bp

SIDE = 24  # elements
CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])

# The mesh: the inner nodes are moved at random.
nodes = np.stack(np.meshgrid(*[np.linspace(0, 1, SIDE + 1)] * 2, indexing="ij"), -1)
nodes[1:-1, 1:-1] += np.random.default_rng(0).uniform(-0.2, 0.2, (SIDE - 1, SIDE - 1, 2)) / SIDE
numbers = np.arange((SIDE + 1) ** 2).reshape(SIDE + 1, SIDE + 1)
elements = np.stack([numbers[i : i + SIDE, j : j + SIDE].ravel() for i, j in (CORNERS + 1) // 2], 1)
nodes = nodes.reshape(-1, 2)

# The slope of shape function i along the local axis r, at the Gauss point q. All weights are 1.
points = CORNERS[:, None] / 3**0.5
slopes = xp.asarray(CORNERS * (1 + CORNERS * points)[..., ::-1] / 4)

jacobians = bp.einsum("eix,qir->eqxr", xp.asarray(nodes[elements]), slopes)
gradients = bp.einsum("qir,eqrx->eiqx", slopes, xp.linalg.inv(jacobians))
local = bp.einsum("eiqx,eq,ejqx->eij", gradients, xp.linalg.det(jacobians), gradients)

stiffness = np.zeros((len(nodes), len(nodes)))
np.add.at(stiffness, (elements[:, :, None], elements[:, None]), np.array(local.tolist()))

# The patch test: a linear temperature on the boundary must give the same one inside.
exact = 1 + nodes @ [2, -3]
inside = numbers[1:-1, 1:-1].ravel()
load = -stiffness[inside] @ np.where(np.isin(numbers.ravel(), inside), 0, exact)
check(np.linalg.solve(stiffness[np.ix_(inside, inside)], load), exact[inside])
np.testing.assert_allclose(exact @ stiffness @ exact, 2**2 + 3**2)  # its energy
