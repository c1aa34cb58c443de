"""Entry points that apply to a whole function or process: `optimize`, `install` and `explain`."""
