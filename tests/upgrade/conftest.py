import functools

import pytest

from pgdurable_celery.store import migrations
from tests.support.release import COMMITS, Release


@pytest.fixture(scope="session")
def release_of(tmp_path_factory):
    return functools.cache(lambda version: Release(version, tmp_path_factory.mktemp("release")))


@pytest.fixture(params=COMMITS, ids=lambda version: f"version {version}")
def release(request, release_of, empty_site):
    """Each release, which has made its schema in `empty_site`."""
    (found := release_of(request.param)).migrate(empty_site.url)
    return found


@pytest.fixture
def previous(release_of, empty_site):
    """The same, for the last release alone."""
    (found := release_of(migrations.PREVIOUS)).migrate(empty_site.url)
    return found
