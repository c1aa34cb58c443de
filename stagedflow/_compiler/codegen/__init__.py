"""From the tensor IR to the loop IR under a schedule: bufferization, tiling and vectorization."""
