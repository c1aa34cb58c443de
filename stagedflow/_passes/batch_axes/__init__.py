"""Finding the axes along which a loop's elements never interact, and tiling the loop along them for a kernel."""
