"""What a graph can say. Import the public names from `shims`."""
