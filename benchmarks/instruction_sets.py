"""Hold every side to AVX2 if the command line has `--avx2`. Import it before any library.

ONNX Runtime picks its kernels by the CPU alone, and has no such switch.
"""

import os
import sys

FLAG = "--avx2"
IS_HELD = FLAG in sys.argv
TARGET = "llvm -mcpu=haswell" if IS_HELD else "llvm"

_AVX2 = {
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
# Some machines pin a library to an old kernel, which would flatter us.
for variable in (*_AVX2, "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)
if IS_HELD:
    os.environ.update(_AVX2)
