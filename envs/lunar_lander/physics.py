"""The lander's motion and its contact with the ground, in metres, seconds and radians.

Box2D simulates three jointed bodies with 180 solver iterations. Here one rigid body carries all
the mass, and each leg is a massless lever on the hull's origin: it holds until the ground's torque
on it passes `LEG_TORQUE`, folds beyond that, and then unfolds slowly. That needs few iterations.

Arrays over the legs are ordered right, left, like the contact flags in the observation.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

DT = 1 / 50
PIXELS_PER_METRE = 30
WORLD_WIDTH = 20.0
WORLD_HEIGHT = 40 / 3
NUM_SEGMENTS = 10
SEGMENT_WIDTH = WORLD_WIDTH / NUM_SEGMENTS

# Hull and legs together.
MASS = 4.958889
INERTIA = 0.91226
INVERSE_MASS = np.array([1 / MASS, 1 / MASS, 1 / INERTIA], np.float32)

# Shapes are relative to the hull's origin, and run anticlockwise.
CENTRE_OF_MASS = np.array([0.0, 0.08874], np.float32)
HULL = (
    np.array([(-14, 17), (-17, 0), (-17, -10), (17, -10), (17, 0), (14, 17)], np.float32)
    / PIXELS_PER_METRE
)
_HULL_EDGES = np.roll(HULL, -1, axis=0) - HULL
HULL_NORMALS = np.stack([_HULL_EDGES[:, 1], -_HULL_EDGES[:, 0]], axis=-1)
HULL_NORMALS /= np.linalg.norm(HULL_NORMALS, axis=-1, keepdims=True)
_RIGHT_LEG = np.array([(18, -10), (18, -26), (22, -26), (22, -10)], np.float32) / PIXELS_PER_METRE
LEGS = np.stack([_RIGHT_LEG, _RIGHT_LEG[::-1] * np.array([-1, 1], np.float32)])
LEG_SIDE = np.array([1, -1], np.float32)

# Gymnasium's joint limits, 0.4 and 0.9, are measured from legs built at an angle of -0.05.
LEG_UNFOLDED = 0.35
LEG_FOLDED = 0.85
LEG_TORQUE = 40.0
LEG_UNFOLD_SPEED = 0.3
LEG_MASS = 0.0711
LEG_INERTIA = 0.059  # About the pivot. It only shares out overlap between leg and hull.
FRICTION = (0.1 * 0.2) ** 0.5  # Box2D takes the geometric mean of the ground's and the leg's.

# Box2D keeps a thin skin between shapes. These are distances between the bare shapes.
TOUCH_GAP = 0.02  # Closer than this at the start of a step is a contact.
REST_GAP = 0.015  # A contact is eased out to this.
IMPACT_GAP = 0.005  # Closer than this at the end of a step is a contact at once.
OVERLAP_RECOVERY = 0.2

REST_SPEED = 0.01
REST_SPIN = 2 * np.pi / 180
SOLVER_ITERATIONS = 6
NO_SEGMENT = -1


class Body(struct.PyTreeNode):
    """The lander's mechanical state."""

    pose: jax.Array  # [3] x and y of the centre of mass, angle
    velocity: jax.Array  # [3] the rate of `pose`
    leg_angle: jax.Array  # [2] from LEG_UNFOLDED to LEG_FOLDED
    foot_impulse: jax.Array  # [2, 2] normal and tangent, for each leg: the next solve starts here
    hull_gap: jax.Array  # Kept from the last step, because it is slow to compute.


class Contacts(struct.PyTreeNode):
    """What the lander met during one step."""

    foot_segment: jax.Array  # [2] the ground segment each leg touches, or NO_SEGMENT
    hull_hit: jax.Array
    still: jax.Array


class Feet(struct.PyTreeNode):
    """The corner of each leg that is nearest to the ground."""

    gap: jax.Array  # [2]
    segment: jax.Array  # [2]
    jacobian: jax.Array  # [2, 2, 3] normal and tangent speed for a unit of the body's velocity
    lever: jax.Array  # [2, 2] normal and tangent speed for a unit of folding speed
    grip: jax.Array  # [2, 2] least and greatest tangent impulse for a unit of normal impulse


def rotate(points: jax.Array | np.ndarray, angle: jax.Array) -> jax.Array:
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    x, y = points[..., 0], points[..., 1]
    return jnp.stack([cos * x - sin * y, sin * x + cos * y], axis=-1)


def cross(a: jax.Array, b: jax.Array) -> jax.Array:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def hull_origin(pose: jax.Array) -> jax.Array:
    return pose[:2] - rotate(CENTRE_OF_MASS, pose[2])


def hull_corners(pose: jax.Array) -> jax.Array:
    """World positions, [6, 2]."""
    return hull_origin(pose) + rotate(HULL, pose[2])


def leg_corners(pose: jax.Array, leg_angle: jax.Array) -> jax.Array:
    """World positions, [2, 4, 2]."""
    return hull_origin(pose) + rotate(LEGS, (pose[2] + LEG_SIDE * leg_angle)[:, None])


def apply_impulse(body: Body, impulse: jax.Array, point: jax.Array) -> Body:
    """Push the body at `point`. Both vectors are in the world's frame."""
    wrench = jnp.append(impulse, cross(point - body.pose[:2], impulse))
    return body.replace(velocity=body.velocity + INVERSE_MASS * wrench)


def advance(body: Body, terrain: jax.Array, gravity: jax.Array) -> tuple[Body, Contacts]:
    """Move the body by DT over `terrain`, the heights at the ends of the ground's segments."""
    feet = _find_feet(body.pose, body.leg_angle, terrain)
    touching = feet.gap < TOUCH_GAP
    falling = body.replace(velocity=body.velocity.at[1].add(gravity * DT))
    velocity, fold_speed, foot_impulse = _solve_contacts(falling, feet, touching)

    pose = body.pose + DT * velocity
    leg_angle = jnp.minimum(body.leg_angle + DT * fold_speed, LEG_FOLDED)
    moved_feet = _find_feet(pose, leg_angle, terrain)
    struck = moved_feet.gap < IMPACT_GAP
    hull_gap = _hull_gap(pose, terrain)
    pose, leg_angle = _remove_overlap(pose, leg_angle, moved_feet, touching)

    contacts = Contacts(
        foot_segment=jnp.where(touching | struck, feet.segment, NO_SEGMENT),
        hull_hit=(body.hull_gap < TOUCH_GAP) | (hull_gap < IMPACT_GAP),
        still=(jnp.linalg.norm(velocity[:2]) < REST_SPEED)
        & (jnp.abs(velocity[2]) < REST_SPIN)
        & jnp.all(jnp.abs(fold_speed) < REST_SPIN),
    )
    return Body(pose, velocity, leg_angle, foot_impulse, hull_gap), contacts


def _ground_below(points: jax.Array, terrain: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each point: its distance above the segment under it, that segment, and its slope."""
    x, y = points[..., 0], points[..., 1]
    segment = jnp.clip(jnp.floor(x / SEGMENT_WIDTH), 0, NUM_SEGMENTS - 1)
    index = segment.astype(jnp.int32)
    slope = (terrain[index + 1] - terrain[index]) / SEGMENT_WIDTH
    height = terrain[index] + slope * (x - segment * SEGMENT_WIDTH)
    gap = (y - height) * jax.lax.rsqrt(1 + slope**2)
    beyond_the_edge = (x < 0) | (x > WORLD_WIDTH)
    return jnp.where(beyond_the_edge, WORLD_HEIGHT, gap), index, slope


def _hull_gap(pose: jax.Array, terrain: jax.Array) -> jax.Array:
    corner_gaps, _, _ = _ground_below(hull_corners(pose), terrain)
    # A peak can reach the hull between two corners. Only the nearest one is within range.
    nearest = jnp.clip(jnp.round(pose[0] / SEGMENT_WIDTH), 0, NUM_SEGMENTS)
    peak = jnp.stack([nearest * SEGMENT_WIDTH, terrain[nearest.astype(jnp.int32)]])
    peak_from_hull = rotate(peak - hull_origin(pose), -pose[2])
    peak_gap = jnp.max(jnp.sum((peak_from_hull - HULL) * HULL_NORMALS, axis=-1))
    return jnp.minimum(corner_gaps.min(), peak_gap)


def _find_feet(pose: jax.Array, leg_angle: jax.Array, terrain: jax.Array) -> Feet:
    corners = leg_corners(pose, leg_angle)
    gaps, segments, slopes = _ground_below(corners, terrain)
    lowest = np.arange(2), jnp.argmin(gaps, axis=-1)
    foot, slope = corners[lowest][:, None], slopes[lowest]
    cos = jax.lax.rsqrt(1 + slope**2)
    sin = slope * cos
    axes = jnp.stack([jnp.stack([-sin, cos], axis=-1), jnp.stack([cos, sin], axis=-1)], axis=1)
    # A foot wedged in a valley also rests on the other slope, which pushes it along this one.
    tilt = (slope[:, None] - slopes) / jnp.maximum(1 + slope[:, None] * slopes, 0.5)
    wedge = jnp.where(gaps < TOUCH_GAP, tilt, 0)
    return Feet(
        gap=gaps[lowest],
        segment=segments[lowest],
        jacobian=jnp.concatenate([axes, cross(foot - pose[:2], axes)[..., None]], axis=-1),
        lever=cross(foot - hull_origin(pose), axes) * LEG_SIDE[:, None],
        grip=jnp.stack([wedge.min(axis=-1) - FRICTION, wedge.max(axis=-1) + FRICTION], axis=-1),
    )


def _solve_contacts(
    body: Body, feet: Feet, touching: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Projected Gauss-Seidel. Returns the velocity, the legs' folding speeds and the impulses."""
    response = feet.jacobian * INVERSE_MASS
    effective_mass = 1 / jnp.sum(feet.jacobian * response, axis=-1)
    unloaded_speed = jnp.where(body.leg_angle > LEG_UNFOLDED, -LEG_UNFOLD_SPEED, 0.0)
    unloaded_speed = unloaded_speed.astype(jnp.float32)
    can_fold = (body.leg_angle < LEG_FOLDED) & (feet.lever[:, 0] > 0.05)
    fold_lever = jnp.where(can_fold, feet.lever[:, 0], 1.0)

    def relax_leg(
        leg: int, velocity: jax.Array, impulse: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        normal, tangent = impulse
        normal_lever, tangent_lever = feet.lever[leg]

        rise = jnp.sum(feet.jacobian[leg, 0] * velocity) + normal_lever * unloaded_speed[leg]
        needed = jnp.where(touching[leg], jnp.maximum(normal - effective_mass[leg, 0] * rise, 0), 0)
        bearable = (LEG_TORQUE * DT - tangent * tangent_lever) / fold_lever[leg]
        # MASS includes the leg, but the ground stops the leg directly, not through its joint.
        bearable += LEG_MASS * jnp.sum(feet.jacobian[leg, 0] * (velocity - body.velocity))
        new_normal = jnp.where(can_fold[leg], jnp.clip(bearable, 0, needed), needed)
        velocity += response[leg, 0] * (new_normal - normal)
        # The leg gives way by whatever approach it is too weak to stop.
        unstopped = (needed - new_normal) / effective_mass[leg, 0]
        fold_speed = unloaded_speed[leg] + unstopped / fold_lever[leg]

        slide = jnp.sum(feet.jacobian[leg, 1] * velocity) + tangent_lever * fold_speed
        least, greatest = feet.grip[leg] * new_normal
        new_tangent = jnp.clip(tangent - effective_mass[leg, 1] * slide, least, greatest)
        velocity += response[leg, 1] * (new_tangent - tangent)
        return velocity, fold_speed, jnp.stack([new_normal, new_tangent])

    def relax_both(
        _: jax.Array, solution: tuple[jax.Array, jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        velocity, _, impulse = solution
        velocity, right_speed, right_impulse = relax_leg(0, velocity, impulse[0])
        velocity, left_speed, left_impulse = relax_leg(1, velocity, impulse[1])
        fold_speed = jnp.stack([right_speed, left_speed])
        return velocity, fold_speed, jnp.stack([right_impulse, left_impulse])

    impulse = jnp.where(touching[:, None], body.foot_impulse, 0)
    velocity = body.velocity + jnp.sum(response * impulse[..., None], axis=(0, 1))
    return jax.lax.fori_loop(0, SOLVER_ITERATIONS, relax_both, (velocity, unloaded_speed, impulse))


def _remove_overlap(
    pose: jax.Array, leg_angle: jax.Array, feet: Feet, touching: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Lift the feet out of the ground without changing any velocity, mostly by folding the legs."""
    gap = jnp.maximum(feet.gap, IMPACT_GAP)
    lift = gap - feet.gap + touching * OVERLAP_RECOVERY * jnp.maximum(REST_GAP - gap, 0)

    lever = jnp.maximum(feet.lever[:, 0], 0)
    fold = lift * lever / (lever**2 + LEG_INERTIA / MASS)
    fold = jnp.minimum(fold, LEG_FOLDED - leg_angle)

    jacobian = feet.jacobian[:, 0]
    response = jacobian * INVERSE_MASS
    push = (lift - fold * lever) / jnp.sum(jacobian * response, axis=-1)
    return pose + jnp.sum(response * push[:, None], axis=0), leg_angle + fold
