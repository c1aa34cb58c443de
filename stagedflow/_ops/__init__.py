"""The control-flow operations, with one family in each module."""
