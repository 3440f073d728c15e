"""For slow tests of which a quicker or a like one always runs. `--thorough` adds them."""

import pytest


def thorough(*values):
    """One case of a parametrized test."""
    return pytest.param(*values, marks=pytest.mark.thorough)
