"""Sizes as people read them."""


def format_bytes(size: int) -> str:
    """In decimal units, as the Hub shows them."""
    for unit, scale, digits in (("GB", 1e9, 2), ("MB", 1e6, 1), ("kB", 1e3, 0)):
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size} bytes"
