import json

import pytest

from shims import Adder
from tests.support.sampling import sampled
from tests.tools.probe.hidden import GPUS

THEIRS = """
from shims import Adder, Arithmetic, Contract
from tests.tools.probe.hidden import hidden
from tests.tools.probe.planted import Planted

REAL = Arithmetic(operands="bf16", adder=Adder(terms=8, fraction_bits=18))
matmul = hidden(REAL)


class Boastful(Planted):
    def __init__(self):
        super().__init__(Contract(name="F32"), REAL)
"""


@pytest.mark.parametrize(("gpu", "operands", "adder"), sampled(GPUS, [0, 12]), ids=str)
def test_the_tensor_core_chip_shows_its_knobs(shims, gpu, operands, adder):
    knobs = (f"--knob={each}" for each in (f"gpu={gpu}", f"operands={operands}", "promote_every=128"))
    status, out, _ = shims("probe", "tensor-core", *knobs, "--no-functions", "--json")
    report = json.loads(out)
    assert (status, report["fit"], report["emulated"], report["differences"]) == (0, "exact", True, [])
    found = Adder(**report["arithmetic"]["adder"] | {"least_exponent": None})
    assert (report["arithmetic"]["operands"], found) == (operands, adder.model_copy(update={"promote_every": 128}))
    assert report["contract"] == report["declared"]


def test_a_chip_on_paper_is_said_to_be_emulated(shims):
    status, out, _ = shims("probe", "tensor-core", "--knob", "operands=e4m3")
    assert status == 0 and "its emulation was probed" in out and "They were left out" in out
    assert "32 at a time aligned to 13 bits" in out and "agrees with the declared contract" in out


def test_a_function_has_no_declaration_and_a_chip_that_contradicts_its_own_fails(shims, project):
    (project / "theirs.py").write_text(THEIRS)
    status, out, _ = shims("probe", "theirs.py:matmul", "--operands", "bf16")
    assert status == 0 and "Adder(terms=8, fraction_bits=18)" in out and "declared" not in out
    status, out, _ = shims("probe", "theirs.py:Boastful", "--no-functions")
    assert status == 1 and "CONTRADICTS" in out
    status, _, err = shims("probe", "theirs.py:matmul", "--knob", "a=1")
    assert status == 1 and "is a function, which has no knobs" in err
