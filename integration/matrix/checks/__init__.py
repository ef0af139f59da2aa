"""What a case does on each of its ranks. A check takes the case and its feature's settings, and asserts."""
