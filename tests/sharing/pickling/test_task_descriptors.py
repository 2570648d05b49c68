import os
import threading

import pytest

import allocator_core as ac
from allocator_core.regions.lending import keep_alive
from allocator_core.sharing.pickling import task_descriptors
from sharing.peers import peer


def test_a_ticket_works_once(host):
    region, task = host.allocate(8), threading.Event()
    ticket = task_descriptors.deposit(region.fileno(), keep_alive(region), task)
    with task_descriptors.collect(ticket) as descriptor:
        assert os.path.sameopenfile(descriptor, region.fileno())
    with pytest.raises(ac.SharingError), task_descriptors.collect(ticket):
        pass


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_ticket_is_no_use_to_another_user(host):
    region, task = host.allocate(8), threading.Event()
    ticket = task_descriptors.deposit(region.fileno(), keep_alive(region), task)
    source = f"""
        import socket
        os.seteuid(65534)
        with socket.socket(socket.AF_UNIX) as link:
            link.bind({ticket[1]!r})
            link.connect({ticket[0]!r})
            received = socket.recv_fds(link, 100, 10)[:2]
        print(received)
    """
    with peer(source) as stranger:
        assert stranger.stdout.readline() == "(b'', [])\n"
    with task_descriptors.collect(ticket) as descriptor:
        assert os.path.sameopenfile(descriptor, region.fileno())
