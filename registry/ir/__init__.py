"""Values, types and graphs: how they are built, printed and stored."""
