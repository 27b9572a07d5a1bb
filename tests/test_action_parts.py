"""Each part of an action keeps its own mask and bounds, however the parts are nested."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import spaces

import common
import envs
from envs.reading.actions import actions_of
from tests.worlds import Wage

VERB_TARGET = spaces.Dict({"verb": spaces.Discrete(2), "target": spaces.Discrete(5)})


def random_space(rng, with_boxes, depth=0):
    """A space whose names are in no order, and a mask for each choice, in the same nesting."""
    if depth == 0 or (depth < 2 and rng.random() < 0.4):
        parts, masks = zip(*(random_space(rng, with_boxes, depth + 1) for _ in "ab"), strict=True)
        if rng.random() < 0.3:
            return spaces.Tuple(parts), masks
        names = rng.permutation([*"wxyz"])[:2].tolist()
        by_name = [dict(zip(names, own, strict=True)) for own in (parts, masks)]
        return spaces.Dict(by_name[0]), by_name[1]
    if with_boxes and depth == 2 and rng.random() < 0.4:
        return spaces.Box(0, 1, (2,)), None
    count = int(rng.integers(3, 5))
    return spaces.Discrete(count), rng.permutation(count) < 2


def in_order(tree):
    if isinstance(tree, dict | tuple):
        inner = tree.values() if isinstance(tree, dict) else tree
        return [leaf for own in inner for leaf in in_order(own)]
    return [] if tree is None else [tree]


@pytest.mark.parametrize("seed", range(10))
def test_exactly_the_legal_actions_are_taken_in_every_layout(seed):
    rng = np.random.default_rng(seed)
    space, nested = random_space(rng, with_boxes=seed % 2)
    each = in_order(nested)
    layouts = [
        nested,
        tuple(each),
        np.concatenate(each),
        np.stack([np.pad(x, (0, max(map(len, each)) - len(x))) for x in each]),
        np.array([all(x) for x in itertools.product(*each)]).reshape([*map(len, each)]),
    ]
    for mask, heads in itertools.product(layouts, {True, bool(seed % 2)}):
        obs = {"x": np.zeros(2), "action_mask": mask}
        actions = actions_of(space, heads, obs)

        def act(draws, actions=actions, obs=obs):
            return actions.applied(actions.uniform(draws, actions.mask(obs, ())))

        taken = jax.jit(jax.vmap(act))(rng.uniform(-1, 1, (64, actions.size)))

        def check(legal, chosen):
            assert legal is None or {*chosen.tolist()} == {*np.flatnonzero(legal)}

        jax.tree.map(check, nested, taken, is_leaf=lambda x: x is None)


@pytest.mark.parametrize(
    "masks",
    [
        {"action_mask": {"target": np.arange(5) == 3}},
        {"target": {"action_mask": np.arange(5) == 3}, "verb": {"action_mask": np.ones(2)}},
        {"action_mask": collections.namedtuple("M", "target verb")(np.arange(5) == 3, np.ones(2))},
    ],
)
def test_a_mask_may_name_its_parts(masks):
    obs = {"x": np.zeros(2)} | masks
    actions = actions_of(VERB_TARGET, False, obs)
    legal = [actions.applied(x) for x in np.flatnonzero(actions.mask(obs, ()))]
    assert [(x["verb"], x["target"]) for x in legal] == [(0, 3), (1, 3)]


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ({"a": np.ones(2), "b": np.ones(5)}, "keys a, b name no action"),
        ({"verb": np.ones(2), "taget": np.ones(5)}, "keys taget name no action"),
        ({"verb": np.ones(5), "target": np.ones(2)}, r"does not fit actions \(5,\) in target"),
        (np.ones((5, 2)), "does not fit"),
        ((np.ones(5), np.ones(2)), "does not fit"),
    ],
)
def test_a_mask_in_another_order_is_refused(mask, cause):
    obs = {"x": np.zeros(2), "action_mask": mask}
    with pytest.raises(common.SettingError, match=cause):
        actions_of(VERB_TARGET, True, obs).mask(obs, ())


class Sliding(Wage):
    """One part's range moves with `reach`, and another's narrows as `pay` grows."""

    def action_space(self, params):
        slide = spaces.Box(params.reach, params.reach + 1, (1,))
        inner = spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 8 / params.pay, ())])
        return spaces.Dict({"slide": slide, "inner": inner})

    def step_env(self, key, state, action, params):
        *outcome, info = super().step_env(key, state, 0, params)
        seen = {"reach": params.reach, "slide": action["slide"][0], "narrow": action["inner"][1]}
        return *outcome, info | seen


@pytest.mark.parametrize("push", [0, 99])
def test_each_part_reaches_its_drawn_bounds_and_no_further(push):
    task = common.Task(*envs.make(Sliding, reach="1,5", pay="2,4"), heads=True)

    def first_step(key):
        return task.step(key, task.reset(key), jnp.array([0.0, push, push]))[1].info

    info = jax.jit(jax.vmap(first_step))(jax.random.split(jax.random.key(0), 32))
    assert {*info["reach"].tolist()} == {1, 5} and {*info["pay"].tolist()} == {2, 4}
    np.testing.assert_array_equal(info["slide"], info["reach"] + bool(push))
    np.testing.assert_array_equal(info["narrow"], bool(push) * 8 / info["pay"])


def test_a_draw_may_not_change_a_parts_choices():
    class Geared(Wage):
        def action_space(self, params):
            return spaces.Tuple([spaces.Discrete(params.coins), spaces.Box(0, 1, ())])

    with pytest.raises(common.SettingError, match="changes the number of actions"):
        envs.make(Geared, coins="2:4")
