"""Loop transformations, one in each file. `pipeline.py` lists them in order."""
