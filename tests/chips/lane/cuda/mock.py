"""A stand-in for NVIDIA's driver. It keeps the driver's rules, and runs the PTX from which each cubin was made."""

import ctypes
import itertools
import threading
from collections import Counter
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

from shims import CudaKnobs, LaneShim
from shims.chips.lane.cuda.device import CudaDevice
from shims.chips.lane.cuda.driver import Driver
from tests.chips.lane.cuda.ptx import Kernel

real = pytest.importorskip("cuda.bindings.driver")
compiler = pytest.importorskip("shims.chips.lane.cuda.simt.compiler")

compiled = cache(compiler.compiled)
BY_IMAGE = {}
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 8,
    "COMPUTE_CAPABILITY_MINOR": 6,
    "MULTIPROCESSOR_COUNT": 28,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 101376,
    "MEMORY_CLOCK_RATE": 7501000,
    "GLOBAL_MEMORY_BUS_WIDTH": 192,
}
WITHOUT_CONTEXT = ("cuInit", "cuDriver", "cuDevice", "cuCtx")


def recorded(program, capability):
    made = compiled(program, capability)
    BY_IMAGE[made.cubin] = made
    return made


@cache
def has_driver():
    with suppress(RuntimeError):
        return bool(real.cuDriverGetVersion())
    return False


class Failed(Exception):
    """With the name of a status."""


class Api:
    """What `cuda.bindings.driver` offers. Calls are counted, and `live` holds what has not been given back."""

    def __init__(self, memory=1 << 24, version=13000, **attributes):
        self.card, self.calls, self.failing = Card(memory, version, ATTRIBUTES | attributes), Counter(), {}

    def __getattr__(self, name):
        if not name.startswith("cu"):
            return getattr(real, name)

        def call(*arguments):
            if not has_driver():  # the real function converts its arguments, and only then looks for the library
                with pytest.raises(RuntimeError):
                    getattr(real, name)(*arguments)
            self.calls[name] += 1
            try:
                if name in self.failing:
                    raise Failed(self.failing[name])
                if not name.startswith(WITHOUT_CONTEXT) and not self.card.pushed[threading.get_ident()]:
                    raise Failed("INVALID_CONTEXT")
                result = getattr(self.card, name)(*arguments)
            except Failed as failed:
                return getattr(real.CUresult, f"CUDA_ERROR_{failed}"), None
            return real.CUresult.CUDA_SUCCESS, *([] if result is None else [result])

        return call


class Card:
    """Work in the stream is done only when the stream is waited for."""

    def __init__(self, memory, version, attributes):
        self.version = version
        self.memory, self.attributes = np.full(memory, 0xA5, np.uint8), attributes
        self.live, self.pushed, self.queue, self.uploaded = {}, Counter(), [], 0
        self._top, self._numbers = 512, itertools.count(1 << 40)

    def _made(self, kind, content=None, number=None):
        handle = kind(number or next(self._numbers))
        self.live[kind, int(handle)] = content
        return handle

    def _of(self, kind, handle):
        return self.live[kind, int(handle)]

    def _destroy(self, kind, handle):
        del self.live[kind, int(handle)]

    def _bytes(self, address, size):
        blocks = ((start, length) for (kind, start), length in self.live.items() if kind is real.CUdeviceptr)
        assert any(start <= address <= address + size <= start + length for start, length in blocks)
        return self.memory[address : address + size]

    def _later(self, stream, work):
        self._of(real.CUstream, stream)
        self.queue.append(work)

    def cuInit(self, flags): ...

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGet(self, ordinal):
        return real.CUdevice(ordinal)

    def cuDeviceGetName(self, length, device):
        return b"NVIDIA GeForce RTX 3060\0junk".ljust(length)

    def cuDeviceGetAttribute(self, attribute, device):
        return self.attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def cuDeviceTotalMem(self, device):
        return len(self.memory)

    def cuDevicePrimaryCtxRetain(self, device):
        return self._made(real.CUcontext, number=1)

    def cuDevicePrimaryCtxRelease(self, device):
        self._destroy(real.CUcontext, 1)

    def cuCtxPushCurrent(self, context):
        self._of(real.CUcontext, context)
        self.pushed[threading.get_ident()] += 1

    def cuCtxPopCurrent(self):
        self.pushed[threading.get_ident()] -= 1

    def cuStreamCreate(self, flags):
        return self._made(real.CUstream)

    def cuStreamDestroy(self, stream):
        self._destroy(real.CUstream, stream)

    def cuStreamSynchronize(self, stream):
        while self.queue:
            self.queue.pop(0)()

    def cuMemAlloc(self, size):
        if not size or self._top + size > len(self.memory):
            raise Failed("OUT_OF_MEMORY" if size else "INVALID_VALUE")
        address, self._top = self._top, self._top + -(-size // 256) * 256
        return self._made(real.CUdeviceptr, size, address)

    def cuMemFree(self, address):
        assert not self.queue
        self._destroy(real.CUdeviceptr, address)

    def cuMemsetD8Async(self, address, byte, size, stream):
        self._later(stream, lambda: self._bytes(address, size).fill(byte))

    def cuMemcpyHtoDAsync(self, address, host, size, stream):
        self.uploaded += size
        self._later(stream, lambda: ctypes.memmove(self._bytes(address, size).ctypes.data, host, size))

    def cuMemcpyDtoHAsync(self, host, address, size, stream):
        self._later(stream, lambda: ctypes.memmove(host, self._bytes(address, size).ctypes.data, size))

    def cuModuleLoadData(self, image):
        return self._made(real.CUmodule, {"made": BY_IMAGE[image], "shared": 48 << 10})

    def cuModuleGetFunction(self, module, name):
        assert name.decode() == self._of(real.CUmodule, module)["made"].entry
        return real.CUfunction(int(module))

    def cuModuleUnload(self, module):
        self._destroy(real.CUmodule, module)

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        if value > self.attributes["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]:
            raise Failed("INVALID_VALUE")
        self._of(real.CUmodule, function)["shared"] = value

    def cuGraphCreate(self, flags):
        return self._made(real.CUgraph, [])

    def cuGraphAddKernelNode(self, graph, dependencies, count, node):
        nodes, module = self._of(real.CUgraph, graph), self._of(real.CUmodule, node.func)
        assert [int(each) for each in dependencies[:count]] == [len(nodes)] * bool(nodes), "each follows the last"
        assert (node.gridDimY, node.gridDimZ, node.blockDimY, node.blockDimZ) == (1, 1, 1, 1)
        if not node.gridDimX or node.sharedMemBytes > module["shared"]:
            raise Failed("INVALID_VALUE")
        kernel = Kernel(module["made"].ptx)
        pointers = (ctypes.c_void_p * len(kernel.parameters)).from_address(node.kernelParams)
        parameters = list(map(ctypes.string_at, pointers, kernel.parameters.values()))
        geometry = node.gridDimX, node.blockDimX, node.sharedMemBytes
        nodes.append(lambda: kernel.run(self.memory, *geometry, parameters))
        return real.CUgraphNode(len(nodes))

    def cuGraphInstantiate(self, graph, flags):
        return self._made(real.CUgraphExec, list(self._of(real.CUgraph, graph)))

    def cuGraphDestroy(self, graph):
        self._destroy(real.CUgraph, graph)

    def cuGraphLaunch(self, graph, stream):
        for node in self._of(real.CUgraphExec, graph):
            self._later(stream, node)

    def cuGraphExecDestroy(self, graph):
        self._destroy(real.CUgraphExec, graph)


class MockLane(LaneShim):
    """The CUDA lane with its real device, on the stand-in."""

    def __init__(self, api, **knobs):
        super().__init__(CudaKnobs(**knobs))
        self.api = api

    def link(self):
        link = super().link()
        link.device = lambda: CudaDevice(link.profile, lambda: Driver(self.api))
        return link
