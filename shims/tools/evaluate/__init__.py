"""How accurate is a model on a chip, on the user's own text or data?"""
