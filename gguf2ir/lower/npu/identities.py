"""Ops that change nothing and are each like no other, so that the NPU pipeline puts them in no repeated block."""

from itertools import islice, permutations
from string import ascii_letters


def einsum_equation(number: int, rank: int) -> str:
    """The pipeline compares attributes, and each number gives another spelling of the same equation."""
    axes = "".join(next(islice(permutations(ascii_letters, rank), number, None)))
    return f"{axes}->{axes}"
