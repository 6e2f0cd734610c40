"""NumPy, whose BLAS can misjudge an Arm CPU."""

import numpy

from .common import LEFT, RIGHT, expect, product


def matmul() -> str:
    known = product()
    for dtype in ("float32", "float64"):
        got = numpy.array(LEFT, dtype) @ numpy.array(RIGHT, dtype)
        expect("NumPy's matmul in " + dtype, got.tolist(), known)
    return "fp32 and fp64"
