"""`python -m tests [OPTIONS OF PYTEST]` installs what the tests need into .venv, and runs them there.

They run on all cores; `-n 0` runs them in one process. `--quick` runs a few from each stage, in under a minute.
"""

import sys

from tools.environment import python_with, run

run(python_with("test"), "-m", "pytest", "--numprocesses=auto", "--dist=worksteal", *sys.argv[1:])
