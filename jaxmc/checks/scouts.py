"""Look for modes that the chains have not found, or cannot cross between.

In coordinates whitened by the chains, each scout tries random places far out, and keeps the one
where the gradient points least towards home. From there it climbs by BFGS, whose curvature gives
the summit's mass by Laplace's method. A quarter of the scouts climb from the chains themselves.
The search is written for NumPy and `jax.numpy` alike, so an ordinary run compiles only `sound`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmc.core.chain_map import map_chains
from jaxmc.core.pytrees import AnyArray, PyTree, namespace, rows, take, while_loop
from jaxmc.model.coordinates import Coordinates
from jaxmc.model.findings import Check
from jaxmc.model.target import Target
from jaxmc.noise import Noise
from jaxmc.state.layout import Shapes

#: Scouts need this many chains to tell them the scale, and find little in more dimensions.
LEAST_CHAINS, MOST_DIMENSION = 8, 64
_MOST_SCOUTS = 32
# In four dimensions, one try in a hundred lands in the basin of a mode that is half as wide.
_TRIES, _CLIMBS = 32, 31
_NEAREST, _FURTHEST = 4.0, 48.0
_SUMMIT_DECREMENT, _LEAST_VALLEY = 0.02, 2.0
# Climbing ends when no scout expects to gain this much from its next step.
_LEAST_GAIN = 1e-5
# Off centre, since halfway between two modes may be the top of a third.
_BETWEEN = 0.42
# A mode with this share of the mass, 25 sd away, changes a variance by 6%.
_LEAST_MASS = 1e-4
# No mode is trusted to be more than exp(this) times wider in every direction.
_MOST_LOG_WIDTH = 3.0


class Sightings(NamedTuple):
    """Each scout's summit, and its mass over that of the chains' best mode.

    The mass is zero unless a valley with no chains in it parts the two. `is_visited` says that
    there are chains on the far side.
    """

    positions: PyTree
    mass: AnyArray
    is_visited: AnyArray

    @property
    def is_real(self) -> AnyArray:
        return self.mass > _LEAST_MASS

    def checks(self, least_mass: float, chains: PyTree) -> tuple[Check, ...]:
        """A check for each number. The one in which the mode is furthest from the chains fails."""
        xp, mass, numbers = namespace(self), self.mass * ~self.is_visited, rows(chains)
        where = rows(self.positions)[:, xp.argmax(mass)]
        furthest = xp.argmax(abs(where - numbers.mean(1)) / (numbers.std(1) + 1e-30))
        severity = (np.arange(len(where)) == furthest) * mass.max() / least_mass
        mend = "Weigh it with kernel=jaxmc.tempered(jaxmc.hmc()) and a start in each mode."
        return tuple(
            Check(
                severity[index],
                where[index],
                f"Another mode, near {name} = {{size:.4g}}, has real mass and no chain. {mend}",
                kind="other_mode",
            )
            for index, name in enumerate(Shapes.of(take(chains, (..., 0))).names)
            if xp is not np or severity[index] > 1
        )


class _Climbers(NamedTuple):
    """Arrays end in the scout axis. `inverse` is BFGS's Hessian inverted, and `log_det` its."""

    point: AnyArray
    height: AnyArray
    slope: AnyArray
    inverse: AnyArray
    log_det: AnyArray
    pace: AnyArray

    @property
    def direction(self) -> AnyArray:
        return (self.inverse * self.slope).sum(1)

    @property
    def decrement(self) -> AnyArray:
        """Twice the height that a whole step is expected to gain."""
        return (self.slope * self.direction).sum(0)

    def climbed(self, xp: Any, point: AnyArray, height: AnyArray, slope: AnyArray) -> "_Climbers":
        step, change, size = point - self.point, self.slope - slope, len(point)
        curvature = (step * change).sum(0)
        # The first step sets the scale of the directions that no step will take.
        scale = xp.where(self.log_det == 0, curvature / (change**2).sum(0), 1)
        bent = scale * (self.inverse * change).sum(1)
        half = (step * (1 + (change * bent).sum(0) / curvature) / 2 - bent) / curvature
        inverse = scale * self.inverse + step[:, None] * half + half[:, None] * step
        gain = self.pace * (step * self.slope).sum(0) / scale / curvature
        log_det = self.log_det + size * xp.log(scale) + xp.log(gain)
        is_convex = (curvature > 1e-5) & xp.isfinite(log_det)
        learned = map(
            partial(xp.where, is_convex), (inverse, log_det, 1), (*self[3:5], 2 * self.pace)
        )
        rose = (height >= self.height) & xp.isfinite(height + slope.sum(0))
        higher, slower = (point, height, slope, *learned), self._replace(pace=self.pace / 4)
        return _Climbers(*map(partial(xp.where, rose), higher, slower))


def prepare(target: Target, noise: Noise, positions: PyTree) -> tuple[Array, Array]:
    """The chains' coordinates, and the places to try in units of the chains' spread."""
    space = Coordinates(target, take(positions, (..., 0)))
    chains = map_chains(space.unconstrain, positions)
    size, count = space.dimension, min(chains.shape[1], _MOST_SCOUTS)
    normals = noise.normal((_TRIES, size, count))
    radii = _NEAREST * (_FURTHEST / _NEAREST) ** noise.uniform((_TRIES, 1, count))
    directions = normals / jnp.linalg.norm(normals, axis=1, keepdims=True)
    return chains, directions * radii * max(size / 4, 1) ** 0.5


def sound(target: Target, like: PyTree, places: Array, count: Array) -> Array:
    """For the first `count` of these (coordinate, scout) matrices, the gradient of the log density
    with that itself as a last row."""

    def once(index: Array, found: Array) -> Array:
        at = map_chains(partial(Coordinates(target, like).point, with_gradient=True), places[index])
        return found.at[index].set(rows((at.gradient, at.log_density + at.log_jacobian)))

    return lax.fori_loop(0, count, once, jnp.pad(places, ((0, 0), (0, 1), (0, 0))))


def positions_at(target: Target, like: PyTree, points: Array) -> PyTree:
    return map_chains(lambda x: Coordinates(target, like).constrain(x)[0], points)


def scout(chains: AnyArray, far: AnyArray, sounded: Callable[..., AnyArray]) -> Sightings:
    """What scouts find, with coordinates for positions. The arrays are those of `prepare`."""
    xp, (_, size, count), dtype = namespace(chains), far.shape, far.dtype
    centre = chains.mean(1, keepdims=True)
    covariance = (chains - centre) @ (chains - centre).T / chains.shape[1]
    ridge, eye = 1e-4 + (size / chains.shape[1]) ** 2, xp.eye(size, dtype=dtype)
    factor = xp.linalg.cholesky(covariance * (1 + ridge * eye))
    chains = xp.linalg.solve(factor, chains - centre)
    is_home = np.arange(count) < count // 4
    homes = chains[:, np.arange(count) * 4 * chains.shape[1] // count % chains.shape[1]]
    tries = xp.where(is_home, homes, far)

    def heights(points: AnyArray) -> tuple[AnyArray, AnyArray]:
        places = xp.broadcast_to(centre + factor @ points, far.shape)
        found = sounded(places, np.int32(len(points)))[: len(points)]
        return found[:, -1], factor.T @ found[:, :-1]

    def climb(carry: tuple[Any, _Climbers]) -> tuple[Any, _Climbers]:
        index, scouts = carry
        point = scouts.point + scouts.pace * scouts.direction
        (height,), (slope,) = heights(point[None])
        return index + 1, scouts.climbed(xp, point, height, slope)

    def is_climbing(carry: tuple[Any, _Climbers]) -> AnyArray:
        return (carry[0] < _CLIMBS) & (carry[1].pace * carry[1].decrement > _LEAST_GAIN).any()

    height, slope = heights(tries)
    homeward = -(slope * tries).sum(1) / xp.sqrt((slope**2).sum(1) * (tries**2).sum(1))
    best = xp.where(xp.isfinite(height + homeward), homeward, 2).argmin(0), ..., np.arange(count)
    height, zeros = xp.fmax(height[best], -np.inf), xp.zeros(count, dtype)
    start = _Climbers(
        tries[best].T, height, slope[best].T, eye[..., None] + zeros, zeros, zeros + 1
    )
    scouts = while_loop(is_climbing, climb, (0, start))[1]
    home = xp.argmax(xp.where(is_home, scouts.height + scouts.log_det / 2, -np.inf))
    between = scouts.point + _BETWEEN * (scouts.point[:, home, None] - scouts.point)
    judged = _judged(scouts, home, heights(between[None])[0][0], chains)
    return Sightings(centre + factor @ scouts.point, *judged)


def _judged(scouts: _Climbers, best: Any, floor: Any, chains: Any) -> tuple[AnyArray, AnyArray]:
    xp, home = namespace(scouts), take(scouts, (..., best))
    is_summit = scouts.decrement < _SUMMIT_DECREMENT
    offsets = scouts.point - home.point[:, None]
    shares = (chains - home.point[:, None]).T @ offsets / (offsets**2).sum(0)
    has_valley = ~(floor > xp.minimum(scouts.height, home.height) - _LEAST_VALLEY)
    is_apart = has_valley & ((abs(shares - 0.5) < 0.1).mean(0) <= 1 / 32)
    width = xp.minimum((scouts.log_det - home.log_det) / 2, _MOST_LOG_WIDTH * len(chains))
    mass = xp.exp(xp.minimum(scouts.height - home.height + width, 30))
    is_mode = is_summit & is_summit[best] & is_apart & (mass > 0) & (offsets != 0).any(0)
    return xp.where(is_mode, mass, 0), (shares > 0.5).any(0)
