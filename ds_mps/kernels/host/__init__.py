"""The ops that offload runs on the CPU: optimizers over host memory, and file I/O."""
