import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import allocator_core as ac

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **settings) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def register(client):
    from allocator_core.interop.dask import AllocatorPlugin

    return lambda *name, **options: client.register_plugin(AllocatorPlugin(*name, **options))


@pytest.mark.guest
def test_every_worker_serves_its_tasks_from_its_own_backend(client, register):
    register("aligned_malloc", limit=16 << 20)
    workers = list(client.nthreads())
    arrays = [client.submit(np.ones, 1 << 20, workers=[each], pure=False) for each in workers]
    distributed.wait(arrays)
    live = client.run(
        lambda dask_worker: dask_worker.plugins["allocator-core"].backend.stats().live_bytes
    )
    assert live == dict.fromkeys(workers, 8 << 20)
    with pytest.raises(MemoryError):
        client.submit(np.ones, 4 << 20).result()

    client.unregister_worker_plugin("allocator-core")
    assert [array.sum() for array in client.gather(arrays)] == [1 << 20] * 2
    assert client.submit(lambda: get_handler_name(), pure=False).result() == "default_allocator"


def test_registering_again_replaces_the_backend(client, register):
    register(limit=1 << 20)
    register()
    task = client.submit(lambda: get_handler_name(np.ones(1 << 20)))
    assert task.result() == "allocator_core"


def test_unregistering_leaves_the_worker_as_it_was(client, register):
    register()
    register()
    client.unregister_worker_plugin("allocator-core")
    are_own = client.run(lambda dask_worker: dask_worker.execute.__self__ is dask_worker)
    assert list(are_own.values()) == [True, True]


def test_memory_that_numpy_cannot_use_fails_the_registration(client, register):
    with pytest.raises(ac.BackendUnavailableError, match="memfd"):
        register("memfd")
    assert client.submit(lambda: np.ones(3).sum()).result() == 3
