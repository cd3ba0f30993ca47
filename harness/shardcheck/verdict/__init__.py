"""From what the ranks did to one outcome and its explanation. Nothing here starts a process."""
