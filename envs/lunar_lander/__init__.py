"""Gymnasium's discrete LunarLander-v3, without wind, on our own `physics`.

Observation: x, y, their speeds, angle, spin, and a contact flag for the right and the left leg.
Actions: 0 nothing, 1 turn anticlockwise, 2 main engine, 3 turn clockwise.
docs/environments.md says how close it is to the Box2D original.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces

from envs.lunar_lander import physics
from envs.lunar_lander.physics import DT, NO_SEGMENT, PIXELS_PER_METRE, WORLD_HEIGHT, WORLD_WIDTH

NOTHING, TURN_ANTICLOCKWISE, MAIN_ENGINE, TURN_CLOCKWISE = range(4)

PAD_HEIGHT = WORLD_HEIGHT / 4
PAD_EDGES = (8.0, 12.0)
LANDING_SPOT = np.array([WORLD_WIDTH / 2, PAD_HEIGHT + 18 / PIXELS_PER_METRE], np.float32)
HALF_WORLD = np.array([WORLD_WIDTH / 2, WORLD_HEIGHT / 2], np.float32)
SPIN_SCALE = 20 * DT
# Gymnasium reports the velocity of the hull's own centre of mass, this far from the lander's.
HULL_CENTRE_OFFSET = np.array([0.0, 0.101307], np.float32) - physics.CENTRE_OF_MASS

STEPS_TO_REST = 25
MAIN_ENGINE_COST = 0.3
SIDE_ENGINE_COST = 0.03
ENDING_REWARD = 100.0

# Gymnasium pushes the hull for one step while the legs snap into their joints. These are the
# results in Box2D: the x speed, y speed and spin from the strongest push, and the legs' angle.
PUSH_VELOCITY = np.array([4.0321, 4.0332, -0.4521], np.float32)
START_LEG_ANGLE = 0.492
START_ORIGIN = np.array([WORLD_WIDTH / 2, WORLD_HEIGHT + 0.0061], np.float32)


@struct.dataclass
class EnvState(environment.EnvState):
    body: physics.Body
    terrain: jax.Array  # [11] ground heights, evenly spaced across the world
    foot_segment: jax.Array  # [2] the ground segment each leg touches, or NO_SEGMENT
    leg_contact: jax.Array  # [2] the flags in the observation
    still_steps: jax.Array
    crashed: jax.Array
    last_action: jax.Array  # Only for drawing the flame.


@struct.dataclass
class EnvParams(environment.EnvParams):
    gravity: float = -10.0
    main_engine_power: float = 13.0
    side_engine_power: float = 0.6
    max_steps_in_episode: int = 1000


class LunarLander(environment.Environment[EnvState, EnvParams]):
    """Land between the flags and come to rest, without the hull touching the ground."""

    @property
    def default_params(self) -> EnvParams:
        return EnvParams()

    @property
    def name(self) -> str:
        return "LunarLander"

    @property
    def num_actions(self) -> int:
        return 4

    def action_space(self, params: EnvParams | None = None) -> spaces.Discrete:
        return spaces.Discrete(self.num_actions)

    def observation_space(self, params: EnvParams | None = None) -> spaces.Box:
        high = jnp.array([2.5, 2.5, 10, 10, 2 * np.pi, 10, 1, 1], jnp.float32)
        return spaces.Box((-high).at[6:].set(0), high, (8,), jnp.float32)

    def reset_env(self, key: jax.Array, params: EnvParams) -> tuple[jax.Array, EnvState]:
        noise = jax.random.uniform(key, (14,), jnp.float32)
        state = initial_state(noise[:12] * (WORLD_HEIGHT / 2), 2 * noise[12:] - 1, params)
        return self.get_obs(state), state

    def step_env(
        self, key: jax.Array, state: EnvState, action: int | jax.Array, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict[str, Any]]:
        dispersion = jax.random.uniform(key, (2,), jnp.float32, -1, 1)
        return self.transition(state, action, dispersion, params)

    def transition(
        self, state: EnvState, action: int | jax.Array, dispersion: jax.Array, params: EnvParams
    ) -> tuple[jax.Array, EnvState, jax.Array, jax.Array, dict[str, Any]]:
        """`step_env` with the engines' noise given: two numbers in [-1, 1]."""
        action = jnp.asarray(action, jnp.int32)
        main = (action == MAIN_ENGINE).astype(jnp.float32)
        side = (action == TURN_CLOCKWISE).astype(jnp.float32) - (action == TURN_ANTICLOCKWISE)
        body = _fire_engines(state.body, main, side, dispersion, params)
        body, contacts = physics.advance(body, state.terrain, jnp.float32(params.gravity))

        # As in Gymnasium, a foot that slides on to another segment loses its flag until it lands
        # again: leaving the old segment clears it.
        was_airborne = state.foot_segment == NO_SEGMENT
        stayed = state.leg_contact & (contacts.foot_segment == state.foot_segment)
        # Friction can swallow a weak side burst here, but in Box2D it still disturbs the rest.
        still = contacts.still & (main == 0) & (side == 0)
        next_state = state.replace(
            time=state.time + 1,
            body=body,
            foot_segment=contacts.foot_segment,
            leg_contact=(contacts.foot_segment != NO_SEGMENT) & (was_airborne | stayed),
            still_steps=jnp.where(still, state.still_steps + 1, 0),
            crashed=contacts.hull_hit,
            last_action=action,
        )

        obs = self.get_obs(next_state)
        fuel = MAIN_ENGINE_COST * main + SIDE_ENGINE_COST * jnp.abs(side)
        reward = _potential(obs) - _potential(self.get_obs(state)) - fuel
        terminated = self.is_terminated(next_state, params)
        reward = jnp.where(terminated, -ENDING_REWARD, reward)
        reward = jnp.where(next_state.still_steps >= STEPS_TO_REST, ENDING_REWARD, reward)
        return obs, next_state, reward, terminated, {}

    def get_obs(
        self, state: EnvState, params: EnvParams | None = None, key: jax.Array | None = None
    ) -> jax.Array:
        pose, velocity = state.body.pose, state.body.velocity
        swing = physics.rotate(HULL_CENTRE_OFFSET, pose[2] + np.pi / 2) * velocity[2]
        return jnp.concatenate(
            [
                (physics.hull_origin(pose) - LANDING_SPOT) / HALF_WORLD,
                (velocity[:2] + swing) * HALF_WORLD * DT,
                pose[2:],
                velocity[2:] * SPIN_SCALE,
                state.leg_contact.astype(jnp.float32),
            ]
        )

    def is_terminated(self, state: EnvState, params: EnvParams) -> jax.Array:
        out_of_bounds = jnp.abs(self.get_obs(state)[0]) >= 1
        return state.crashed | out_of_bounds | (state.still_steps >= STEPS_TO_REST)

    def draw(self, state: EnvState, params: EnvParams) -> np.ndarray:
        """A 200 x 300 x 3 uint8 picture of one state. It runs on the host."""
        from PIL import Image, ImageDraw

        # Drawn large and shrunk, to smooth the edges.
        width, height = 600, 400
        image = Image.new("RGB", (width, height), (12, 14, 30))
        canvas = ImageDraw.Draw(image)

        def fill(points: Any, colour: tuple[int, int, int]) -> None:
            pixels = np.asarray(points) * PIXELS_PER_METRE
            canvas.polygon([(float(x), height - float(y)) for x, y in pixels], fill=colour)

        terrain = np.asarray(state.terrain)
        skyline = zip(np.linspace(0, WORLD_WIDTH, len(terrain)), terrain, strict=True)
        fill([(0, 0), *skyline, (WORLD_WIDTH, 0)], (205, 205, 212))
        for x in PAD_EDGES:
            foot = np.array([x, terrain[len(terrain) // 2]])
            fill(foot + [(-0.03, 0), (0.03, 0), (0.03, 1.6), (-0.03, 1.6)], (235, 235, 235))
            fill(foot + [(0, 1.6), (0, 1.2), (0.8, 1.4)], (240, 205, 50))

        pose = jnp.asarray(state.body.pose)
        flames = {
            TURN_ANTICLOCKWISE: [(0.5, 0.55), (0.5, 0.3), (1.1, 0.43)],
            MAIN_ENGINE: [(-0.25, -0.33), (0.25, -0.33), (0, -1.4)],
            TURN_CLOCKWISE: [(-0.5, 0.55), (-0.5, 0.3), (-1.1, 0.43)],
        }
        if flame := flames.get(int(state.last_action)):
            outline = physics.rotate(np.array(flame, np.float32), pose[2])
            fill(physics.hull_origin(pose) + outline, (255, 150, 40))
        for leg in physics.leg_corners(pose, state.body.leg_angle):
            fill(leg, (170, 155, 240))
        fill(physics.hull_corners(pose), (220, 70, 60) if state.crashed else (128, 102, 230))
        return np.array(image.reduce(2))


def initial_state(heights: jax.Array, push: jax.Array, params: EnvParams) -> EnvState:
    """The start for 12 rough ground heights and a push whose x and y are in [-1, 1]."""
    heights = heights.at[3:8].set(PAD_HEIGHT)
    # 0.33, not a third, so the pad lies a little below PAD_HEIGHT, as in Gymnasium.
    terrain = 0.33 * (jnp.roll(heights, 1) + heights + jnp.roll(heights, -1))[:-1]
    velocity = jnp.stack([push[0], push[1], push[0]]) * PUSH_VELOCITY
    velocity = velocity.at[1].add(jnp.float32(params.gravity) * DT)
    return EnvState(
        time=jnp.int32(0),
        body=physics.Body(
            pose=jnp.append(START_ORIGIN + physics.CENTRE_OF_MASS, jnp.float32(0)) + DT * velocity,
            velocity=velocity,
            leg_angle=jnp.full(2, START_LEG_ANGLE, jnp.float32),
            foot_impulse=jnp.zeros((2, 2), jnp.float32),
            hull_gap=jnp.float32(WORLD_HEIGHT),
        ),
        terrain=terrain,
        foot_segment=jnp.full(2, NO_SEGMENT, jnp.int32),
        leg_contact=jnp.zeros(2, bool),
        still_steps=jnp.int32(0),
        crashed=jnp.bool_(False),
        last_action=jnp.int32(NOTHING),
    )


def heuristic(obs: jax.Array) -> jax.Array:
    """A PD controller with the gains of Gymnasium's demonstration pilot."""
    x, y, x_speed, y_speed, angle, spin, right_contact, left_contact = obs
    landed = right_contact + left_contact > 0
    lean_towards_pad = jnp.clip(0.5 * x + x_speed, -0.4, 0.4)
    turn = jnp.where(landed, 0, 0.5 * (lean_towards_pad - angle) - spin)
    below_glide_path = jnp.where(landed, 0, 0.55 * jnp.abs(x) - y)
    climb = 0.5 * (below_glide_path - y_speed)
    dead_band = 0.05
    return jnp.select(
        [climb > jnp.maximum(jnp.abs(turn), dead_band), turn > dead_band, turn < -dead_band],
        [MAIN_ENGINE, TURN_ANTICLOCKWISE, TURN_CLOCKWISE],
        NOTHING,
    ).astype(jnp.int32)


def _fire_engines(
    body: physics.Body, main: jax.Array, side: jax.Array, dispersion: jax.Array, params: EnvParams
) -> physics.Body:
    """`main` is 0 or 1; `side` is -1, 0 or 1. An engine's push is opposite to its nozzle."""
    angle = body.pose[2]
    along, across = dispersion
    main_nozzle = jnp.stack([-across, -(4 + 2 * along)])
    side_nozzle = jnp.stack([-(12 * side + 3 * across), -along])
    nozzle = physics.rotate(jnp.where(main > 0, main_nozzle, side_nozzle), angle)
    nozzle /= PIXELS_PER_METRE
    # Gymnasium's side engines ride on an ellipse, so their torque depends on the angle.
    side_mount = jnp.stack([-17 * jnp.sin(angle), 14 * jnp.cos(angle)]) / PIXELS_PER_METRE
    point = physics.hull_origin(body.pose) + nozzle + jnp.abs(side) * side_mount
    power = main * jnp.float32(params.main_engine_power)
    power += jnp.abs(side) * jnp.float32(params.side_engine_power)
    return physics.apply_impulse(body, -power * nozzle, point)


def _potential(obs: jax.Array) -> jax.Array:
    """The shaping reward is the change in this."""
    error = jnp.linalg.norm(obs[0:2]) + jnp.linalg.norm(obs[2:4]) + jnp.abs(obs[4])
    return 10 * (obs[6] + obs[7]) - 100 * error
