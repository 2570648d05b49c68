"""GStreamer calls back from its own threads, at any moment of a program's life."""

import textwrap

import pytest

from pipelines import source
from support import run_python

pytestmark = pytest.mark.guest
START = """
import time
from allocator_core.interop.gstreamer import frames, to_buffer
import gi
gi.require_version("Gst", "1.0")
from gi.repository import Gst  # alone, so that the program's appsink has none of GstApp's methods
Gst.init([])

def play(description, sink=""):
    global pipeline
    pipeline = Gst.parse_launch(f"{description} ! appsink name=sink sync=false {sink}")
    stream = frames(pipeline.get_by_name("sink"), backend)
    pipeline.set_state(Gst.State.PLAYING)
    return stream

backend = ac.open_backend("host", Ledger(ac.MemorySource.DmaBuf))
"""
# GStreamer's own complaint about a pipeline that is dropped while it plays.
UNSTOPPED = r"(?s)\n*\(.*GStreamer-CRITICAL.*"


def run(program):
    return run_python(START + textwrap.dedent(program), noise=UNSTOPPED)


def test_a_buffer_may_go_while_an_exception_is_in_flight():
    program = """
        try:
            print(to_buffer(backend.tensor(8, np.uint8)), 1 / 0)
        except ZeroDivisionError:
            print(backend.stats().live_bytes)
    """
    assert run(program) == "0\n"


def test_exit_while_elements_write_allocate_and_let_go():
    program = f"""
        stream = play({source(-1, width=640, height=480)!r}, "drop=true")
        frame, filling = next(stream), pipeline

        # Each renegotiation frees a pool of blocks and allocates another.
        again = play({source(-1)!r}, "drop=true")
        def renegotiate(pad=pipeline.get_by_name("sink").get_static_pad("sink")):
            while True:
                pad.push_event(Gst.Event.new_reconfigure())
                time.sleep(0.001)
        threading.Thread(target=renegotiate, daemon=True).start()

        slow = Gst.parse_launch("appsrc name=source ! identity sleep-time=2000 ! fakesink")
        slow.set_state(Gst.State.PLAYING)
        for _ in range(300):
            slow.get_by_name("source").emit("push-buffer", to_buffer(backend.tensor(8, np.uint8)))

        import ctypes
        libc = ctypes.CDLL(None)  # The threads go on for a while after Python has ended.
        libc.__cxa_atexit(libc.usleep, ctypes.c_void_p(200_000), None)
    """
    assert run(program) == ""


def test_ctrl_c_ends_a_wait_and_the_stream_goes_on():
    program = """
        stream = play("appsrc name=source caps=video/x-raw,format=GRAY8,width=4,height=1")
        try:
            soon(lambda: os.kill(os.getpid(), signal.SIGINT))
            next(stream)
        except KeyboardInterrupt:
            pipeline.get_by_name("source").emit("push-buffer", Gst.Buffer.new_wrapped(b"abcd"))
            print(next(stream).tobytes())
        pipeline.set_state(Gst.State.NULL)
    """
    assert run(program) == "b'abcd'\n"


def test_ctrl_c_at_any_moment_loses_no_buffer():
    program = f"""
        stream = play({source(-1, width=16, height=16)!r})
        for _ in interrupted_at_random(lambda: to_buffer(next(stream)), 1500):
            pass
        pipeline.set_state(Gst.State.NULL)
        del pipeline, stream
        eventually(lambda: gc.collect() >= 0 and backend.stats().live_bytes == 0)
    """
    assert run(program) == ""


def test_a_forked_child_keeps_its_frame_and_leaves_the_pipeline_alone():
    program = f"""
        stream = play({source(40)!r})
        frame = next(stream)
        pixels, (waiting, done) = frame.numpy(), os.pipe()
        if not (child := os.fork()):
            os.read(waiting, 1)
            try:
                next(stream)
            except ac.SharingError as error:
                print(np.array_equal(frame.numpy(), pixels), "fork" in str(error))
            del frame, stream
            sys.exit()
        frame.free()
        count = sum(1 for _ in stream)
        os.write(done, b"!")
        print(os.waitpid(child, 0)[1], count)
        pipeline.set_state(Gst.State.NULL)
    """
    assert run(program) == "True True\n0 39\n"


@pytest.mark.parametrize("kind", ["Buffer", "Bus"])
def test_bindings_that_hide_addresses_are_refused(kind):
    program = f"""
        Gst.{kind}.__hash__ = lambda self: 16
        try:
            to_buffer(None)
        except ac.BackendUnavailableError as error:
            print("hides an object's address" in str(error))
    """
    assert run(program) == "True\n"


def test_without_the_bindings_only_planes_works():
    program = """
        sys.modules["gi"] = None
        from allocator_core.interop.gstreamer import planes, to_buffer
        try:
            to_buffer(None)
        except ac.BackendUnavailableError as error:
            print("allocator-core[gstreamer]" in str(error))
    """
    assert run_python(program) == "True\n"
