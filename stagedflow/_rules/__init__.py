"""Our vmap and reverse-mode rules."""
