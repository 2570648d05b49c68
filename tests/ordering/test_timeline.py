"""The timeline, under someone else's driver whose commands end when the test says so."""

import allocator_core as ac
from support import Ledger


class Scripted(ac.Timeline):
    """An event is a list, which is empty once its command is over."""

    def __init__(self):
        super().__init__()
        self.after_next_wait = []

    def enqueue_marker(self, wait_for):
        return []

    def is_done(self, event):
        return not event

    def wait_for(self, event):
        event.clear()
        if self.after_next_wait:
            self.after_next_wait.pop()()


class Plain(ac.Backend):
    name = "plain"
    sources = ac.MemorySource.Malloc


def run_on_new_region(backend, event):
    region = backend.allocate(64)
    backend.submit(lambda views: event, [region], [True])
    return region


def test_a_wait_does_not_cover_a_later_command_with_the_same_event():
    ledger, timeline, stream = Ledger(), Scripted(), ["running"]

    def other_thread():
        stream.append("running")
        run_on_new_region(backend, stream).free()

    with Plain(ledger, timeline=timeline, pool=False) as backend:
        first = run_on_new_region(backend, stream)
        timeline.after_next_wait.append(other_thread)
        with first.map("r"):
            backend.stats()
            assert not (stream and ledger.frees)
        stream.clear()


def test_polling_never_waits():
    """A driver's only wait may be for everything on its queue."""
    timeline, waits = Scripted(), []
    with Plain(timeline=timeline) as backend:
        timeline.after_next_wait.append(lambda: waits.append(1))
        run_on_new_region(backend, [])
        backend.stats()
        assert not waits
