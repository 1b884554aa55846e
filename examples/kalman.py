"""A Kalman filter for each of many targets that move in a plane, all at once.

python kalman.py [numpy | cupy | torch | jax]
"""

from typing import Any

import numpy as np
from libraries import check, xp

import blasplan as bp

TARGETS, STEPS = 200, 10
MOTION = np.eye(4) + 0.1 * np.eye(4, k=2)  # a state is a position and a velocity
SENSOR = np.eye(2, 4)
DRIFT = 0.01 * np.eye(4)


def filtered(readings: Any, variances: Any) -> Any:
    """The last state of each target. Its sensor has a variance of its own along each axis."""
    motion, sensor, drift, eye = map(xp.asarray, (MOTION, SENSOR, DRIFT, np.eye(4)))
    x, p = xp.asarray(np.zeros((TARGETS, 4))), xp.asarray(np.tile(np.eye(4), (TARGETS, 1, 1)))
    for z in readings:
        x = bp.einsum("ij,fj->fi", motion, x)
        p = bp.einsum("ij,fjk,lk->fil", motion, p, motion) + drift
        s = bp.einsum("mi,fij,nj->fmn", sensor, p, sensor) + variances[:, None] * eye[:2, :2]
        gain = bp.einsum("fij,mj,fmn->fin", p, sensor, xp.linalg.inv(s))
        x = x + bp.einsum("fim,fm->fi", gain, z - bp.einsum("mi,fi->fm", sensor, x))
        kept = eye - bp.einsum("fim,mj->fij", gain, sensor)
        p = bp.einsum("fij,fjk,flk->fil", kept, p, kept)  # Joseph's form
        p = p + bp.einsum("fim,fm,fjm->fij", gain, variances, gain)
    return x


def by_loop(readings: Any, variances: Any) -> Any:
    """The same for one target, on the host."""
    x, p = np.zeros(4), np.eye(4)
    for z in readings:
        x, p = MOTION @ x, MOTION @ p @ MOTION.T + DRIFT
        gain = p @ SENSOR.T @ np.linalg.inv(SENSOR @ p @ SENSOR.T + np.diag(variances))
        x, p = x + gain @ (z - SENSOR @ x), p - gain @ SENSOR @ p
    return x


rng = np.random.default_rng(0)
variances = rng.uniform(0.01, 0.1, (TARGETS, 2))
paths = 0.1 * np.arange(STEPS)[:, None, None] * rng.normal(size=(TARGETS, 2))
readings = paths + rng.normal(size=paths.shape) * variances**0.5

expected = np.array([by_loop(readings[:, f], variances[f]) for f in range(TARGETS)])
check(filtered(xp.asarray(readings), xp.asarray(variances)), expected)
