"""One cluster for all tests here, with dsjob installed by Helm and a new namespace for each test.

DSJOB_TEST_CONTEXT names a cluster to use in place of our own, and DSJOB_KEEP_CLUSTER=1 keeps
our own for the next run.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster import images
from tests.cluster.clusters import NamedCluster, OwnCluster, find_tool
from tests.cluster.deployment import Deployment, Space
from tests.cluster.jobs import VALUES
from tests.helpers import eventually, unavailable

BUILD_ORDER = ("trainer", "prometheus", "openmpi", "trainer-full", "plain")  # each after its base


def images_of(test):
    return [name for marker in test.iter_markers("images") for name in marker.args]


def pytest_collection_modifyitems(items):
    """Put the tests that need a large image last, so that the others run while it is built."""
    items.sort(key=lambda test: bool(images_of(test)))
    for test in filter(images_of, items):
        test.add_marker(pytest.mark.timeout(2400))  # it may have to wait for a build


@pytest.fixture(scope="session")
def cluster():
    if context := os.environ.get("DSJOB_TEST_CONTEXT"):
        yield NamedCluster(context, os.environ.get("DSJOB_TEST_LOAD"))
        return
    if obstacle := OwnCluster.obstacle():
        unavailable(f"No test cluster: {obstacle}. DSJOB_TEST_CONTEXT can name one of yours.")
    own, keep = OwnCluster("tests"), bool(os.environ.get("DSJOB_KEEP_CLUSTER"))
    try:
        own.up(reuse=keep)
        yield own
    finally:
        if not keep:
            own.down()


@pytest.fixture(scope="session")
def own_cluster(cluster):
    if not isinstance(cluster, OwnCluster):
        unavailable("It changes the cluster itself, so it runs only on our own")
    return cluster


@pytest.fixture(scope="session")
def deployment(cluster):
    deployed = Deployment(cluster)
    deployed.install(**VALUES)
    yield deployed
    if isinstance(cluster, NamedCluster):
        deployed.remove()


@pytest.fixture(scope="session", autouse=True)
def builds(request, deployment):
    """Build the images that the selected tests need, in the background: most tests only wait."""
    wanted = {name for test in request.session.items for name in images_of(test)}
    if not find_tool("prometheus"):
        wanted.discard("prometheus")
    names = [name for name in BUILD_ORDER if name in wanted]
    with ThreadPoolExecutor(1) as builder:
        yield {name: builder.submit(images.provide, deployment.cluster, name) for name in names}
        builder.shutdown(cancel_futures=True)


@pytest.fixture(autouse=True)
def loaded_images(request, builds):
    """Wait until the images of the test's `images` marker are on the nodes."""
    for name in images_of(request.node):
        if name not in builds:
            unavailable(f"{name} is not on the PATH")
        builds[name].result()


@pytest.fixture
def space(deployment):
    made = Space(deployment)
    yield made
    made.remove()


@pytest.fixture
def gpus(own_cluster, deployment):
    """Each of our two nodes offers two made-up GPUs. Waits until earlier tests have left them."""
    busy = ["pods", "-A", "-l", "dsjob.io/job", "--field-selector", "status.phase=Running"]
    eventually(lambda: not own_cluster.get(*busy)["items"])
