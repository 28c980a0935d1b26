"""What a margin is, and one file for each paper with its margin and its head."""
