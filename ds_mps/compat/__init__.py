"""What each library needs in order to work on mps, and what it must refuse there."""
