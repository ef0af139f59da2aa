"""Starting ranks: on this Mac, or on several over ssh."""
