"""Whether a training job fits on each Mac.

`models` reads the model and `workload` says how it is trained. `footprint` counts the bytes kept for its
parameters, `trace` those of its activations, and `plans` adds each setup's buffers. `advice` chooses.
"""
