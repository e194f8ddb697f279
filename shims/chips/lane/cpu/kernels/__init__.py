"""Each kernel takes its chunk first. The chunks of a launch write apart from each other."""
