"""gymnax's CartPole, with a picture for `sweep.play`. CartPole-v0 is this with 200 steps."""

import numpy as np
from gymnax.environments.classic_control import cartpole
from PIL import Image, ImageDraw

WIDTH, HEIGHT, TRACK = 360, 160, 125


class CartPole(cartpole.CartPole):
    def draw(self, state: cartpole.EnvState, params: cartpole.EnvParams) -> np.ndarray:
        pixels_per_metre = WIDTH / (2.2 * float(params.x_threshold))
        x = WIDTH / 2 + pixels_per_metre * float(state.x)
        pole = 2 * float(params.length) * pixels_per_metre
        tip = (x + pole * np.sin(float(state.theta)), TRACK - pole * np.cos(float(state.theta)))
        image = Image.new("RGB", (WIDTH, HEIGHT), "white")
        pen = ImageDraw.Draw(image)
        pen.line([(0, TRACK + 10), (WIDTH, TRACK + 10)], "grey")
        pen.rectangle([(x - 18, TRACK - 4), (x + 18, TRACK + 14)], "black")
        pen.line([(x, TRACK), tip], "peru", width=6)
        return np.asarray(image)
