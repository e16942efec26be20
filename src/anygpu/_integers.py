"""Integer arithmetic that the host and kernels share."""


def ceil_div(a: int, b: int) -> int:
    """`a / b` rounded up, for integers."""
    return -(-a // b)
