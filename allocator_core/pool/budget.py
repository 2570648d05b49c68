"""How much a pool may hold before it gives back idle memory to make way for new."""

from typing import NamedTuple

from allocator_core.pool.accounts import Accounts


class _Slack(NamedTuple):
    """Over the demand."""

    percent: int
    most_percent: int
    size: int


_WITH_PURGE = _Slack(6, 8, 2 << 20)
_WITHOUT_PURGE = _Slack(20, 25, 1 << 20)
_WHEN_SCARCE = _Slack(2, 2, 0)
_MOST_PERCENT_FOR_A_CYCLE = 300


class Budget:
    """The demand, which is the recent peak of bytes in use, and some slack.

    Memory that goes back while the demand stays level is likely to be asked for again. So the slack
    then rises, and further for sizes that take turns and can't share slabs, until the calls stop.
    """

    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._slack: _Slack | None = None
        self._percent = self._demand = self._shed_bytes = self._served_before = 0
        self.choose_slack(is_scarce=False)

    def choose_slack(self, is_scarce: bool) -> None:
        usual = _WITH_PURGE if self._accounts.purges else _WITHOUT_PURGE
        slack = _WHEN_SCARCE if is_scarce else usual
        if slack is not self._slack:
            self._slack, self._percent = slack, slack.percent
            self._accounts.set_slack(slack.percent, slack.size)

    def note_shed(self, size: int, requested: int) -> None:
        """`size` bytes went back to keep the budget, with `requested` more about to be in use."""
        figures, slack = self._accounts.figures(), self._slack
        demand = max(figures["demand"], figures["used_bytes"] + requested)
        if demand > self._demand + self._demand // 32:
            self._demand, self._shed_bytes = demand, 0
            self._served_before = figures["served_bytes"]
            return
        self._demand = min(self._demand, demand)
        self._shed_bytes += size
        if slack is None or self._shed_bytes * (32 if slack is _WITH_PURGE else 2) <= demand:
            return
        served = figures["served_bytes"] - self._served_before
        if self._percent < slack.most_percent:
            self._percent = min(self._percent * 3 // 2 + 1, slack.most_percent)
        elif slack is not _WITHOUT_PURGE or self._shed_bytes < 2 * demand:
            return
        elif 3 * self._shed_bytes > served:
            self._percent = min(self._percent + 200, _MOST_PERCENT_FOR_A_CYCLE)
        self._accounts.set_slack(self._percent, slack.size)
        self._shed_bytes, self._served_before = 0, figures["served_bytes"]
