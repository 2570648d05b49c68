"""The sizes that a pool treats alike. `heap.floor_class` numbers the same classes."""


def round_to_class(size: int, unit: int) -> int:
    """The largest size of the class that `size` is in."""
    step = max(unit, 1 << (size - 1).bit_length() >> 6)
    return (size + step - 1) & -step
