"""What `import subclasskit` adds to `import torch`. The target is under 100 ms.

Each round is a new interpreter that imports a byte-compiled copy of the package, as pip leaves it.
No device takes part, whichever is named.
"""

from __future__ import annotations

import compileall
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import machine, parse_arguments, verdict

TARGET_MS = 100
ROUNDS = 9
SCRIPT = """
import time
for name in ("torch", "subclasskit"):
    wall, cpu = time.perf_counter(), time.process_time()
    __import__(name)
    print(time.perf_counter() - wall, time.process_time() - cpu)
"""


def measure(folder: str) -> list[float]:
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-W", "ignore", "-c", SCRIPT]
    return [1000 * float(s) for s in subprocess.check_output(command, cwd=folder, env=env).split()]


def main() -> None:
    parse_arguments()
    package = Path(importlib.util.find_spec("subclasskit").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        compileall.compile_dir(shutil.copytree(package, Path(folder, package.name)), quiet=1)
        rounds = [measure(folder) for _ in range(ROUNDS)]
    torch_wall, torch_cpu, wall, cpu = map(statistics.median, zip(*rounds, strict=True))
    print(f"{machine()}; median of {ROUNDS}")
    print(f"import torch        {torch_wall:6.0f} ms  ({torch_cpu:.0f} ms of CPU)")
    print(
        f"import subclasskit  {wall:6.0f} ms  ({cpu:.0f} ms of CPU), {wall / torch_wall:.1%} more"
    )
    print(f"under {TARGET_MS} ms: {verdict(wall < TARGET_MS)}")


if __name__ == "__main__":
    main()
