import pytest

from tests.kube.knative import Knative


@pytest.fixture
async def knative(programs):
    knative = await Knative(programs).start()
    yield knative
    await knative.stop()
