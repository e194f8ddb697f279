"""What helps to bring up a chip: each tool is a typed function that gives a report."""
