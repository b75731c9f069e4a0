"""Finding the fewest ops that reproduce a failure."""

from collections.abc import Callable, Sequence

Units = tuple[str, ...]


def narrow(units: Units, fail: Callable[[Sequence[Units]], Sequence[bool]]) -> Units:
    """The shortest run of `units` found to fail. `fail` tries several runs at once.

    Any run of a region's units, in their order, is a legal region: no path leaves it and returns.
    """
    while len(units) > 1:
        middle = len(units) // 2
        halves = units[:middle], units[middle:]
        failing = [half for half, failed in zip(halves, fail(halves), strict=True) if failed]
        if not failing:
            break
        units = failing[0]
    else:
        return units
    # The failure needs ops from both halves. It is most often a pattern of a few neighbours,
    # so grow a window around the middle, and then trim its ends.
    reach = 1
    while not fail([window := units[max(0, middle - reach) : middle + reach]])[0]:
        if window == units:
            return units
        reach *= 2
    for trim in (lambda run, n: run[n:], lambda run, n: run[:-n]):
        step = 1 << len(window).bit_length()
        while step := step // 2:
            if len(window) > step and fail([trim(window, step)])[0]:
                window = trim(window, step)
    return window
