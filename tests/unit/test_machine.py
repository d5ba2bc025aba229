import pytest

from tfrig.runtimes.docker.machine import container_user

ROOTFUL = {"SecurityOptions": ["name=seccomp,profile=default"]}
ROOTLESS = {"SecurityOptions": ["name=seccomp,profile=default", "name=rootless"]}


@pytest.mark.parametrize("info", [ROOTFUL, {}, {"SecurityOptions": None}])
def test_containers_run_as_the_caller(info):
    assert container_user(info, 1234, 100) == (1234, 100)


def test_containers_of_root_run_unprivileged():
    assert container_user(ROOTFUL, 0, 0) == (65532, 65532)


def test_on_a_rootless_engine_container_root_is_the_caller():
    assert container_user(ROOTLESS, 1234, 100) == (0, 0)
