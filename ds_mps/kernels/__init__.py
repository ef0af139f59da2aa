"""Metal kernels, each beside its torch reference, and the optimizer steps built on torch."""
