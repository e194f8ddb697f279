"""Runs one kernel on NumPy arrays, on this machine or on an emulated Arm."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from shims import Buffer, DType, HostDevice, KernelLaunch, LaunchFailed, Pointer, Region
from shims.runtime.table import _resolved, _slots, variant
from shims.target import ARM, EXTENSIONS, host, target
from shims.vector.backend import object_code

BASE = 1 << 40
QEMU = shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-ld")
emulates_neon = pytest.mark.skipif(not QEMU, reason="needs qemu-aarch64 and aarch64-linux-gnu-ld")


def runnable(*isas):
    """Those that run here or under QEMU, as parameters. This machine's best is `auto`."""
    here = [isa for isa in isas if target(isa).runs_here and target(isa) is not host()]
    emulated = [isa for isa in isas if not target(isa).runs_here and EXTENSIONS[isa].machines == ARM]
    return ["auto", *here, *(pytest.param(isa, marks=emulates_neon) for isa in emulated)]


ISAS, EVERY_ISA = runnable("portable", "neon"), runnable(*EXTENSIONS)

# Maps its standard input at BASE, calls each chunk of each launch in turn, and exits with the first bad status.
START = """
.global _start, memset, memcpy
_start: ldr x0, ={base}; ldr x1, ={size}; mov x2, 3; mov x3, 0x11; mov x4, 0; mov x5, 0; mov x8, 222; svc 0
{calls}
    mov x0, 0
9:  mov x8, 93; svc 0
memset: cbz x2, 1f; sub x2, x2, 1; strb w1, [x0, x2]; b memset
1:  ret
memcpy: cbz x2, 1b; sub x2, x2, 1; ldrb w3, [x1, x2]; strb w3, [x0, x2]; b memcpy
"""
CALL = """
    mov x19, 0
2:  ldr x0, ={block}; mov x1, x19; ldr x2, ={rows}; bl {symbol}; cbnz x0, 9f
    add x19, x19, 1; ldr x0, ={chunks}; cmp x19, x0; b.lt 2b
"""


class EmulatedArm(HostDevice):
    """Links the cross-compiled kernels into a program, and runs that under QEMU on a copy of the memory."""

    objects = {}  # noqa: RUF012

    def bind(self, launches):
        return [launch for launch in launches if launch.chunks]

    def replay(self, program, rows):
        image, starts = bytearray(), {}
        for region, memory in self._memory.items():
            starts[region] = len(image)
            image += memory.tobytes() + bytes(64 - len(memory) % 64)

        def view(buffer):
            return SimpleNamespace(ctypes=SimpleNamespace(data=BASE + starts[buffer.region] + buffer.offset))

        calls, files = "", {}
        for launch in program:
            if (form := variant(launch)) not in self.objects:
                symbol = f"kernel{len(self.objects)}"
                self.objects[form] = symbol, object_code(*form, symbol)
            symbol, files[symbol] = self.objects[form]
            calls += CALL.format(block=BASE + len(image), rows=rows, symbol=symbol, chunks=launch.chunks)
            image += np.array([_resolved(slot, view) for slot in _slots(launch)], np.int64).tobytes()
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for symbol, code in files.items():
                (folder / f"{symbol}.o").write_bytes(code)
            (folder / "start.s").write_text(START.format(base=BASE, size=len(image), calls=calls))
            (folder / "memory").write_bytes(image)
            subprocess.run(["aarch64-linux-gnu-as", "start.s", "-o", "start.o"], cwd=folder, check=True)
            subprocess.run(["aarch64-linux-gnu-ld", *folder.glob("*.o"), "-o", "run"], cwd=folder, check=True)
            with (folder / "memory").open("r+b") as memory:
                status = subprocess.run(["qemu-aarch64", "-cpu", "max", folder / "run"], stdin=memory).returncode
            image = (folder / "memory").read_bytes()
        if status:
            raise LaunchFailed(0, f"status {status}")
        for region, memory in self._memory.items():
            memory[:] = np.frombuffer(image, np.uint8, len(memory), starts[region])


def device_for(isa, threads=1):
    return HostDevice(threads) if target(isa).runs_here else EmulatedArm()


def launch(kernel, isa="auto", chunks=1, threads=1, **arguments):
    """Arrays among the arguments are updated in place."""
    device = device_for(isa, threads)
    arrays = {name: array for name, array in arguments.items() if isinstance(array, np.ndarray)}
    for name, array in arrays.items():
        buffer = Buffer(Region(name, array.nbytes), 0, array.nbytes)
        device.allocate(buffer.region)
        device.upload(buffer, array.reshape(-1).view(np.uint8))
        arguments[name] = Pointer(buffer, DType.of(array.dtype))
    device.replay(device.bind([KernelLaunch(kernel, arguments, chunks, target(isa))]), 1)
    for name, array in arrays.items():
        array.reshape(-1).view(np.uint8)[:] = device.download(arguments[name].buffer)
