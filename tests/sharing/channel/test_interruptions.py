"""Ctrl-C at each place in a channel's calls where Python would run a signal handler."""

import textwrap

import pytest

from regions.test_interruptions import run

PRELUDE = """
import uuid
backend, info = ac.open_backend("host", "memfd"), ac.TensorInfo(PAGE, np.uint8)
gc.freeze()
made = []
sys.unraisablehook = lambda failure: None  # `threading` has a finaliser that swallows Ctrl-C.

def create():
    return ac.Channel.create(name, backend, info, slots=2)

def join():
    return ac.Channel.open(name, backend)

def name_is_free():
    try:
        create().close()
    except ac.SharingError:
        return False
    return True

def expect_flow(writer, reader):
    with contextlib.suppress(TimeoutError):
        while True:
            reader.receive(0)
    for frame in [writer.borrow(10), writer.borrow(10)]:
        writer.publish(frame)
    assert reader.receive(10).number + 1 == reader.receive(10).number
"""
CASES = {
    "create": """
        came = interrupted(step, ctrl_c, lambda: made.append(create()))
        made.clear()
        eventually(name_is_free)
    """,
    "open": """
        with create() as writer:
            came = interrupted(step, ctrl_c, lambda: made.append(join()))
            made.clear()
            eventually(lambda: gc.collect() is not None and not writer.readers)
    """,
    "close a writer": """
        writer, reader = create(), join()
        came = interrupted(step, ctrl_c, writer.close)
        writer.close()
        assert name_is_free() and list(reader) == []
    """,
    "close a reader": """
        with create() as writer:
            reader = join()
            came = interrupted(step, ctrl_c, reader.close)
            reader.close()
            assert not writer.readers
    """,
    "publish": """
        with create() as writer, join() as reader:
            frame = writer.borrow()
            came = interrupted(step, ctrl_c, lambda: writer.publish(frame))
            try:
                reader.receive(0)
            except TimeoutError:
                writer.publish(frame)
            del frame
            expect_flow(writer, reader)
    """,
    "publish another tensor": """
        with create() as writer, join() as reader:
            tensor = backend.tensor(PAGE, np.uint8)
            came = interrupted(step, ctrl_c, lambda: writer.publish(tensor))
            writer._publisher.foreign.forget_unused()  # as the writer's thread soon would
            expect_flow(writer, reader)
    """,
}


@pytest.mark.parametrize("case", CASES)
def test_the_channel_goes_on_or_is_closed(case):
    body = textwrap.indent(textwrap.dedent(CASES[case]), "    ")
    loop = "for step in itertools.count():\n    name = uuid.uuid4().hex\n"
    run(f"import contextlib\n{PRELUDE}{loop}{body}    if not came:\n        break\nassert step > 5")
