"""`python -m tests [OPTIONS OF PYTEST]` installs what the tests need into .venv, and runs them there."""

import sys

from examples.environment import python_with, run

run(python_with("test"), "-m", "pytest", *sys.argv[1:])
