import pytest

from tests.support.refinement import PATHS, running


@pytest.fixture(scope="class", params=PATHS)
def backend(request):
    with running(request.param) as name:
        yield name
