"""A language model's loss without all its logits. Start with `head.py`.

This file imports nothing, since `import torch` reaches it.
"""
