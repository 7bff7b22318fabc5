"""Integer arithmetic on sizes."""


def cdiv(size: int, divisor: int) -> int:
    return -(-size // divisor)


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple
