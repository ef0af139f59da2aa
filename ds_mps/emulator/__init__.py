"""An mps device for Linux, backed by host memory, that refuses what a Mac gets wrong."""
