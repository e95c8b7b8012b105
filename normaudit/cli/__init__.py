"""The command line: arguments and exit status."""

import gc
import os
import signal
import sys


def main() -> None:
    # Collecting garbage while torch is imported, and tearing it down at exit, would cost a third of a scan.
    gc.disable()
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # idle threads that spin make parallel CI jobs crawl
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # the usual check would keep CUDA from forked workers
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    from normaudit.cli.app import app

    status = 0
    try:
        app(prog_name="normaudit")
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 2 * bool(stop.code)
    except Exception:  # noqa: BLE001  (a fault of ours must still give status 2)
        sys.excepthook(*sys.exc_info())
        status = 2  # 1 would read as "findings"
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        status = 2
    os._exit(status)
