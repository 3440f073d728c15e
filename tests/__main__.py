"""`python -m tests [OPTIONS OF PYTEST]` installs what the tests need into .venv, and runs them there.

They run on all cores; `-n 0` runs them in one process. `--quick` runs a few from each stage, in under a minute, and
`--thorough` adds the slow cases.
"""

import os
import sys

from tools.environment import python_with, run

# The tests start thousands of processes, and without bytecode each would compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Every core is busy, so a thread that spins while it waits only delays the one that it waits for.
os.environ |= {"OMP_WAIT_POLICY": "passive", "OPENBLAS_NUM_THREADS": "1"}
run(python_with("test"), "-m", "pytest", "--numprocesses=auto", "--dist=worksteal", *sys.argv[1:])
