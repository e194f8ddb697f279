"""Every compiled loop of the emulation is safe from a fork, and gives the same in any number of threads."""

import subprocess
import sys

import numpy as np

from numerics import DType, Rounding, loops
from numerics.arithmetic import dot

FORK_WHILE_COMPILING = """
import os, signal, sys, threading, time
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
import numerics
from numerics import Adder, Approximation, Arithmetic, DType, Rounding, _jit
from numerics.arithmetic import dot, exponential

inside, entry, x = threading.Event(), _jit.entry, np.ones(1 << 20, np.float32)

def slow_entry(*arguments, **options):
    if not inside.is_set():
        with global_compiler_lock:
            inside.set()
            time.sleep(0.2)
    return entry(*arguments, **options)

_jit.entry = slow_entry
for call in (
    lambda: Rounding(DType.E4M3)(x),
    lambda: exponential(x, False, Approximation()),
    lambda: dot(x[None, :4], x[:4, None], Rounding(DType.F16)),
    lambda: Arithmetic(adder=Adder(terms=4, fraction_bits=23)).dot([1], [1]),
):
    sys.modules.pop("numerics._elementwise", None)
    vars(numerics).pop("_elementwise", None)
    inside.clear()
    thread = threading.Thread(target=call)
    thread.start()
    assert inside.wait(60)
    if not (child := os.fork()):
        signal.alarm(30)
        call()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    thread.join()
"""


def test_a_child_forked_while_another_thread_compiles_does_not_hang():
    done = subprocess.run([sys.executable, "-c", FORK_WHILE_COMPILING], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_threads_give_the_same_sums_in_a_narrow_accumulator(monkeypatch):
    a, b = np.random.default_rng(0).standard_normal((2, 37, 37))
    wanted = dot(a, b, Rounding(DType.F16))
    monkeypatch.setattr(loops, "_TERMS_A_THREAD", 1)
    monkeypatch.setattr(loops, "_cores", lambda: 3)
    np.testing.assert_array_equal(dot(a, b, Rounding(DType.F16)), wanted)
