"""What must happen before the rest of the package is imported, which is before the command's `main` can act."""

import os
import signal
import sys
from pathlib import Path

INTERRUPTED = 130


def _is_command() -> bool:
    """Whether this process is `shims` or `python -m shims`. While `-m` imports a package, that is all of `argv[0]`."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":
        return sys.orig_argv[-len(sys.argv)] in ("shims", "-mshims")
    return Path(program).name in ("shims", "shims.exe")


def _leave(number: int, frame: object) -> None:
    os._exit(INTERRUPTED)  # there is nothing to clean up yet, and an import may turn an exception into another


def started() -> None:
    """From here on, Ctrl-C raises `KeyboardInterrupt` again."""
    if signal.getsignal(signal.SIGINT) is _leave:
        signal.signal(signal.SIGINT, signal.default_int_handler)


if sys.platform == "win32":
    _cause = "chip-shims does not run on Windows itself. Use it under WSL."
    raise SystemExit(f"error: {_cause}") if _is_command() else ImportError(_cause)
if _is_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
    signal.signal(signal.SIGINT, _leave)
