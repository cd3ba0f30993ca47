"""Starting, reaching and ending ranks."""
