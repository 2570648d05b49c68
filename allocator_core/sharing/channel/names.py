"""A channel's name: an abstract Unix socket, which goes with its process, or a socket's path."""

import contextlib
import errno
import fcntl
import os
import select
import socket
import stat
import time
from collections.abc import Iterator
from typing import TypeAlias

from allocator_core.errors import SharingError
from allocator_core.sharing.sockets import Link, Socket, is_same_user, poll
from allocator_core.system.waiting import deadline_after, wait_until

Name: TypeAlias = str | os.PathLike[str]

RETRY_SECONDS = 0.02
_PATIENCE_SECONDS = 2.0
_MOST_NAME_BYTES, _MOST_PATH_BYTES = 80, 107


def checked(name: Name) -> str:
    """The name as a `str`. A path object always names a path."""
    if isinstance(name, os.PathLike):
        name = os.path.abspath(name)
    if not isinstance(name, str):
        raise TypeError(f"a channel's name is a str or a path, not {name!r}")
    size = len(os.fsencode(name))
    if not name.startswith("/"):
        if not 0 < size <= _MOST_NAME_BYTES:
            raise ValueError(f"a channel's name has 1 to {_MOST_NAME_BYTES} bytes, not {size}")
    elif size > _MOST_PATH_BYTES:
        raise ValueError(f"a socket's path has at most {_MOST_PATH_BYTES} bytes, not {size}")
    elif "\0" in name:
        raise ValueError(f"a socket's path can't hold a null byte, as {name!r} does")
    return name


def check_group(group: str) -> None:
    if not isinstance(group, str):
        raise TypeError(f"a group's name is a str, not {group!r}")
    if not 0 < len(group) <= _MOST_NAME_BYTES:
        raise ValueError(f"a group's name has 1 to {_MOST_NAME_BYTES} characters, not {len(group)}")


def address_of(name: str) -> bytes:
    encoded = os.fsencode(name)
    return encoded if name.startswith("/") else b"\0allocator-core/%d/%s" % (os.geteuid(), encoded)


def connect(name: str) -> Link | None:
    """A link to whoever listens under the name, or None if nobody does just now."""
    link = Link(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    code = link.connect_ex(address_of(name))
    if code in (errno.ECONNREFUSED, errno.ENOENT, errno.EAGAIN):
        return None
    if code:
        raise OSError(code, os.strerror(code), name)
    if not is_same_user(link):
        raise SharingError(f"the name {name!r} is held by another user's process.")
    return link


class Listener:
    """Holds a name until `give_up`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._file: os.stat_result | None = None
        self.socket = Socket()
        try:
            if name.startswith("/"):
                self._take_path()
            else:
                self._take_abstract_name()
            self.socket.listen()
        except BaseException:
            self.give_up()
            self.socket.close()
            raise

    def _bind(self) -> bool:
        try:
            self.socket.bind(address_of(self._name))
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise OSError(error.errno, error.strerror, self._name) from None
            return False
        return True

    def _take_abstract_name(self) -> None:
        """A closed writer's socket lasts a moment more, in its thread or in a starting program."""
        deadline = deadline_after(_PATIENCE_SECONDS)
        while not self._bind():
            if time.monotonic() > deadline or _answers(self._name, deadline):
                raise self._taken()
            time.sleep(0.0005)

    def _take_path(self) -> None:
        path = self._name
        with _folder_lock(os.path.dirname(path)):
            while not self._bind():
                with contextlib.suppress(FileNotFoundError):  # Its writer has just closed.
                    if not stat.S_ISSOCK(os.lstat(path).st_mode):
                        raise SharingError(
                            f"{path!r} exists and is no socket, so it was left alone. "
                            "Give the channel a path of its own."
                        )
                    if _is_bound(path):
                        raise self._taken()
                    os.unlink(path)
            self._file = os.lstat(path)

    def _taken(self) -> SharingError:
        return SharingError(f"a channel named {self._name!r} already has a writer.")

    def give_up(self) -> None:
        """Safe in a finaliser. Whoever polls the socket wakes, and closes it."""
        file, self._file = self._file, None
        with contextlib.suppress(OSError):
            if file is not None and os.path.samestat(file, os.lstat(self._name)):
                os.unlink(self._name)
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def disown(self) -> None:
        """In a forked child, which must neither keep the name nor remove its file."""
        self._file = None
        self.socket.close()


def _answers(name: str, deadline: float) -> bool:
    """Whether whoever has the name is there to stay. One that is stopped counts."""
    with Socket() as link:
        if code := link.connect_ex(address_of(name)):
            return code != errno.ECONNREFUSED
        if not poll({link.fileno(): select.POLLIN}, deadline):
            return True
        try:
            return bool(link.recv(1))
        except ConnectionError:
            return False


def _is_bound(path: str) -> bool:
    """A datagram socket is refused only where there is no socket, and disturbs none that is."""
    with Socket(socket.SOCK_DGRAM) as probe:
        code = probe.connect_ex(path)
    if code not in (0, errno.EPROTOTYPE, errno.EPERM, errno.ECONNREFUSED):
        raise OSError(code, os.strerror(code), path)
    return code != errno.ECONNREFUSED


@contextlib.contextmanager
def _folder_lock(folder: str) -> Iterator[None]:
    """Keeps two writers from both replacing one stale file. No writer holds it for long."""

    def lock() -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        wait_until(lock, _PATIENCE_SECONDS)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.
        os.close(descriptor)
