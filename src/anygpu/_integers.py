"""Integer arithmetic that the host and kernels share."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
