"""How loops are differentiated in reverse mode."""
