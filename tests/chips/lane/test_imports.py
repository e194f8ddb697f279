"""What the lane's modules import."""

import subprocess
import sys
from graphlib import TopologicalSorter

import grimp

LANE = "shims.chips.lane"


def test_there_is_no_cycle_even_through_types_or_lazy_imports():
    graph = grimp.build_graph("shims", exclude_type_checking_imports=False, cache_dir=None)
    modules = {LANE, *graph.find_descendants(LANE)}
    imports = {module: graph.find_modules_directly_imported_by(module) for module in modules}
    assert f"{LANE}.cpu.link" in imports[f"{LANE}.cpu.backend"]
    TopologicalSorter(imports).prepare()  # raises CycleError, which lists the cycle


def test_the_cpus_answers_load_neither_numba_nor_the_gpus_kernels():
    code = """
import sys
from shims import GraphBuilder, LaneShim, ops
b, lane = GraphBuilder(), LaneShim()
op = ops.Erf(b.input("x", (3,)))
lane.name(), lane.numerics(), lane.supports(op.cls), lane.fits(op, b.build({"y": op}))
assert not {"numba", "shims.chips.lane.cuda.backend"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
