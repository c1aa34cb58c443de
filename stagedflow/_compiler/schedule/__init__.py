"""Schedules: their legality, the candidates, their cost, and selection among them."""
