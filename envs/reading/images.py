"""Which axis of an array has its channels, and whether it is a board or a picture.

Shapes and actions decide where they can. Only what they leave open is judged by the values that
random play meets, since those take a compilation.
"""

import math

from envs.errors import SettingError
from envs.reading.actions import MOST_JOINT_ACTIONS, Actions
from envs.reading.sampling import Values
from envs.reading.spaces import BOARD, NATURE_SIDE, PICTURE, Entry
from envs.reading.statements import STATEMENT

MOST_SYMBOLS = 32
FEW_CHANNELS = 4  # as colours and stacked frames have
MOST_OBLONG = 3  # a board's long side over its short one
CLEAR_ODDS = 3


def oriented(entry: Entry, actions: Actions, least_side: int, values: Values) -> Entry:
    """With its channels' place decided, unless nothing tells it or it is too small an image."""
    if entry.channels_first is not None or len(entry.shape) not in (3, 4):
        return entry
    first, last = (entry._replace(channels_first=x) for x in (True, False))

    def merits(own: Entry) -> tuple[bool, ...]:
        if not own.sides or min(own.sides) < least_side:
            return ()
        short, long = sorted(own.sides)
        is_typical = short == long > own.shape[-3 if own.channels_first else -1]
        return is_typical, picks_cells(own, actions), short == long, long <= MOST_OBLONG * short

    if merits(first) != merits(last) or not merits(last):
        return first if merits(first) > merits(last) else last
    return entry._replace(channels_first=_has_channels_first(entry, values))


def _has_channels_first(entry: Entry, values: Values) -> bool | None:
    """Where both readings make a likely board. None if nothing tells, or if the signs disagree."""
    leading, middle, trailing = entry.shape[-3:]
    is_usual = trailing <= min(leading, middle)
    if is_usual and trailing <= FEW_CHANNELS:
        return False
    one_hot = [values.is_one_hot(entry.name, axis) for axis in (-3, -1)]
    if one_hot[0] != one_hot[1]:
        return one_hot[0]
    if is_usual:
        return False
    odds = values.odds_of_first(entry.name)
    says_first = odds > CLEAR_ODDS or leading <= FEW_CHANNELS
    says_last = odds < 1 / CLEAR_ODDS
    return None if says_first == says_last else says_first


def require_oriented(entry: Entry) -> None:
    if entry.channels_first is None and len(entry.shape) > 2:
        cause = f"nothing shows whether {entry.name} {entry.shape} has its channels first or last"
        statement = f'{STATEMENT} = {{"{entry.name}": "{BOARD}, channels last"}}'
        raise SettingError("env", f"{cause}; say which in its class, as in {statement}")


def picks_cells(board: Entry, actions: Actions) -> bool:
    if actions.choices[:2] == board.sides:
        return math.prod(actions.choices) <= MOST_JOINT_ACTIONS
    cells = math.prod(board.sides)
    return actions.choices in ((cells,), (cells + 1,))


def symbols(entry: Entry) -> int:
    """How many categories a board's number has, or 0 if it is a magnitude or a flag."""
    count = entry.levels.count if entry.levels else 0
    return count if entry.categories or 2 < count <= MOST_SYMBOLS else 0


def is_picture(entry: Entry, values: Values) -> bool:
    """Whether it is large, and holds shades. The Nature CNN's strides would blur single cells."""
    if entry.kind == BOARD or entry.categories or min(entry.sides) < NATURE_SIDE:
        return False
    if entry.kind == PICTURE:
        return True
    count = entry.levels.count if entry.levels else None
    if count and count <= MOST_SYMBOLS:
        return False
    if count == 256 and math.prod(entry.shape) == 3 * math.prod(entry.sides):  # bytes of colour
        return True
    channel_axis = None if len(entry.shape) == 2 else -3 if entry.channels_first else -1
    return values.fewest_symbols(entry.name, channel_axis) > MOST_SYMBOLS
