"""Compile CUDA kernels, and run them on a CPU. Nothing here needs a GPU or its driver."""
