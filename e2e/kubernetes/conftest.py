import pytest
from cluster import Cluster


@pytest.fixture(scope="session")
def installed(request):
    kubeconfig, image = map(request.config.getoption, ("--kubeconfig", "--image"))
    if not (kubeconfig and image):
        pytest.exit("name a disposable cluster and an image: make e2e E2E_KUBECONFIG=... E2E_IMAGE=...", 2)
    cluster = Cluster(kubeconfig, image)
    try:
        cluster.install()
        yield cluster
    finally:
        cluster.helm("uninstall", "tailcut", check=False)
        cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")


@pytest.fixture
def cluster(installed):
    yield installed
    print(installed.kubectl("get", "pods,events", check=False)[-4000:])  # shown on a failure
    print(installed.kubectl("get", "tcsvc,tcep", "-o", "jsonpath={.items[*].status}", check=False))
    print(installed.kubectl("logs", "deploy/tailcut-operator", "--tail=40", check=False))
    installed.kubectl("delete", "tcsvc,tcep", "--all")
