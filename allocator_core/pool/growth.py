"""How the heap grows: the size of the next slab, and how much may be held for it."""

SMALLEST_SLAB = 64 << 10

# What the pool may hold, in percent of the peak of live bytes, before it gives back idle slabs.
_ALLOWANCE = 120
_ALLOWANCE_STEP = 5
_MOST_ALLOWANCE = 140
_MERGES_OF_A_VARIED_PROGRAM = 16


class Growth:
    """One pool's policy.

    A request that dominates the peak, such as a language model's logits, needs care. Were a small
    block to settle in its slab while that is idle, the next such request would need a second one.
    So that slab is dedicated: kept clear of small blocks. If that makes the pool give it back and
    ask for it again, the allowance rises, and past the most, dedication ends. So plugin calls stop.
    """

    def __init__(self) -> None:
        self.dedicates = True
        self._allowance = _ALLOWANCE
        self._drops = 0
        self._given_back: set[int] = set()

    def slab_size(self, needed: int, in_use: int, drops: int) -> int:
        """`drops` counts the blocks freed so far."""
        # A program that is only allocating will soon fill a large slab. One that also frees won't.
        share = in_use * 3 // 16 if drops == self._drops else in_use // 32
        self._drops = drops
        wanted = max(SMALLEST_SLAB, share)
        return max(needed, wanted - wanted % needed)

    def budget(self, needed: int, peak: int) -> int:
        """The most bytes to hold once a slab has been added for `needed`."""
        if self.dedicates and needed in self._given_back:
            self._given_back.remove(needed)
            self.dedicates = self._allowance < _MOST_ALLOWANCE
            self._allowance = self._allowance + _ALLOWANCE_STEP if self.dedicates else _ALLOWANCE
        return max(peak * self._allowance // 100, 16 * SMALLEST_SLAB)

    def deserves_dedication(self, size: int, others: int, peak: int, merges: int) -> bool:
        """Whether a request is dominant, and needed beside `others` live bytes, not instead."""
        varied = merges >= _MERGES_OF_A_VARIED_PROGRAM
        return self.dedicates and varied and 4 * size >= peak and 8 * others >= size

    def note_given_back(self, dedicated_to: int) -> None:
        self._given_back.add(dedicated_to)
