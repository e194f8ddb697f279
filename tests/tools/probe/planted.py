"""A chip whose kernels need not be what it declares."""

import numpy as np

from shims import Arithmetic, ClassId, Fits, HostLink, PythonLaunch, ReferenceShim, Refuse, ops
from tests.tools.probe.hidden import hidden


class Planted(ReferenceShim, HostLink):
    """Its matmul is an arithmetic or a function. Its other functions are exact, unless one is given by name."""

    def __init__(self, contract, matmul, only=None, **functions):
        HostLink.__init__(self)
        self.contract, self.only, self.functions = contract, only, functions
        self.matmul = hidden(matmul) if isinstance(matmul, Arithmetic) else matmul

    def name(self):
        return "planted"

    def fits(self, op, g):
        return Fits() if self.only in (None, op.types[0].dtype) else Refuse(f"it has only {self.only}")

    def numerics(self):
        return self.contract

    def link(self):
        return self

    def lowers(self, cls):
        return cls in (ClassId.PRODUCT, ClassId.ELEMENTWISE)

    def lower(self, op, at):
        def kernel(out, *operands):
            with np.errstate(all="ignore"):
                if isinstance(op, ops.Linear):
                    out[...] = self.matmul(operands[0], operands[1].T)
                elif op.mnemonic in self.functions:
                    out[...] = self.functions[op.mnemonic](operands[0].astype(np.float64))
                else:
                    out[...] = op.evaluate(operands)[0]

        return [PythonLaunch(kernel, (*at.results, *at.operands))]
