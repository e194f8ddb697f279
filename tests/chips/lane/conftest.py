import pytest

from shims import Knobs, LaneShim
from tests.support.kernels import ISAS, device_for


class AnyLane(LaneShim):
    """The lane, on an emulated Arm if this machine cannot run its instruction set."""

    def link(self):
        link = super().link()
        link.device = lambda: device_for(self.knobs.isa, self.knobs.threads)
        return link


@pytest.fixture(params=ISAS)
def lane(request):
    return lambda **knobs: AnyLane(Knobs(isa=request.param, **knobs))
