"""How we call the user's code, seed it, and look into the user's objects."""
