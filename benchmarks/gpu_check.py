"""`make gpu-check`: test the library on this machine's card, then time it there.

It runs offline from a source tree, with nothing installed but torch, Triton, NumPy and pytest.
"""

import argparse
import importlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
_MOST_PROCESSES = 4  # for the tests, most of whose time goes to compiling kernels


def _refuse_without_a_card(rehearsal: bool) -> None:
    if missing := [name for name in ("torch", "triton", "numpy", "pytest") if not find_spec(name)]:
        sys.exit(f"gpu-check failed: {sys.executable} has no {', '.join(missing)}.")
    import torch

    if not rehearsal and not torch.cuda.is_available():
        cause = "finds no card; see nvidia-smi" if torch.version.cuda else "was built without CUDA"
        sys.exit(
            f"gpu-check failed: it needs a CUDA device, and torch {torch.__version__} {cause}."
        )


def _run_tests(kind: str, processes: int) -> bool:
    """Run every test that is marked for this kind of device, shared out among processes."""
    paths = [ROOT / "src", ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, "-m", "pytest", "tests", "-m", kind, "-q", "-rfEs", "--tb=short"]
    # The project's own options need plugins that may not be here.
    command += ["-o", "addopts=--import-mode=importlib", "-p", "no:cacheprovider", "-p", "bare"]
    running = []
    with tempfile.TemporaryDirectory() as folder:
        for index in range(processes):
            log = Path(folder, f"{index}.log")
            with log.open("w") as output:
                share = f"--share={index}/{processes}"
                options = {"cwd": ROOT, "env": environment, "stdout": output, "stderr": output}
                running.append((subprocess.Popen([*command, share], **options), log))
        for process, log in running:
            process.wait()
            print(log.read_text(), flush=True)
    return all(process.returncode == 0 for process, _ in running)


def _stamp(device: Any) -> dict[str, Any]:
    import torch

    from torchdiet import __version__
    from torchdiet.measure.devices import describe_device

    versions = {"python": platform.python_version(), "torchdiet": __version__}
    versions |= {
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__,
    }
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": str(device),
        "device_name": describe_device(device),
        "threads": torch.get_num_threads(),
        "versions": versions,
    }


def main() -> None:
    """Write the results only if every test has passed and every contender agreed."""
    parser = argparse.ArgumentParser("make gpu-check", description=__doc__.splitlines()[0])
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="try the command itself on a CPU, with tiny benchmarks, and save nothing",
    )
    rehearsal, start = parser.parse_args().rehearse, time.monotonic()
    os.environ["TRITON_INTERPRET"] = "1" if rehearsal else "0"
    _refuse_without_a_card(rehearsal)

    # Only now, so that a missing package gets a sentence and not a traceback.
    from benchmarks import gpu, report
    from torchdiet.measure.devices import resolve_device

    device = resolve_device("cpu" if rehearsal else "cuda")
    processes = min(_MOST_PROCESSES, os.cpu_count() or 1)
    print(f"Testing on {_stamp(device)['device_name']}, in {processes} processes.", flush=True)
    passed = _run_tests(device.type, processes)
    if not passed:  # a card may be hard to come by, so learn all that this run can tell
        print("Some tests failed. The times follow, but will not be saved.", flush=True)

    bench, suites = gpu.Bench(device, rehearsal), {}
    for name, measure in gpu.SUITES.items():
        print(f"{name}, at {time.monotonic() - start:.0f} s: {measure.__doc__}", flush=True)
        suites[name] = _stamp(device) | {"rows": measure(bench)}
        print(report.table(suites[name]).text(), end="\n\n", flush=True)
    ratios = [row["Against the floor"]["value"] for row in suites["gpu-kernels"]["rows"]]
    met = sum(ratio <= gpu.GOAL for ratio in ratios)
    print(f"Triton is within {gpu.GOAL}× the floor in {met} of {len(ratios)} cases.")

    seconds = f"{time.monotonic() - start:.0f} s"
    if not passed:
        sys.exit(f"gpu-check failed after {seconds}: see the tests above. Nothing was saved.")
    if rehearsal:
        print(f"The rehearsal took {seconds}. It proves nothing about a card, and saved nothing.")
        return
    report.save_card(suites)
    print(
        f"gpu-check passed in {seconds}, and wrote {report.CARD_RESULTS.relative_to(ROOT)} and "
        f"{report.PAGE.relative_to(ROOT)}. book/gpu.md says what to do next."
    )


if __name__ == "__main__":
    main()
