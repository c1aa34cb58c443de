"""The tensor IR, which has whole arrays as values, and its passes."""
