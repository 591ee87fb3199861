"""Arithmetic on sizes."""


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def previous_power_of_two(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def power_of_two(size: int, most: int, least: int = 16) -> int:
    """The side of a tile: the one that covers `size`, held between `least` and `most`."""
    return max(least, min(previous_power_of_two(most), next_power_of_two(size)))
