import pytest


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", default="", help="The cluster to test on. It is never guessed.")
    parser.addoption("--image", default="", help="REPOSITORY:TAG built from the Dockerfile, on that cluster.")


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(900))
