"""An order of rows as text for the manifest: "0:63:2 1:64:2" is the even rows below 64, and then the odd ones."""

from functools import lru_cache


@lru_cache  # Most layers have the same order.
def describe_rows(order: tuple[int, ...]) -> str:
    ranges, start = [], 0
    while start < len(order):
        end = start + 1
        step = (order[end] - order[start] if end < len(order) else 1) or 1
        while end < len(order) and order[end] - order[end - 1] == step:
            end += 1
        ranges.append(f"{order[start]}:{order[end - 1] + (1 if step > 0 else -1)}:{step}")
        start = end
    return " ".join(ranges)


def parse_rows(text: str) -> list[range]:
    return [range(*map(int, each.split(":", 2))) for each in text.split()]
