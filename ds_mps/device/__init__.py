"""Memory, random state, streams and events of the mps device."""
