"""DiLoCo (arXiv 2311.08105): ranks train alone, and now and then take one outer step together.

`worker` is the algorithm. `loop` applies it to a PyTorch optimizer, and `engine` to a DeepSpeed engine.
"""

# The file that marks a checkpoint as DiLoCo's.
INDEX = "diloco.json"
