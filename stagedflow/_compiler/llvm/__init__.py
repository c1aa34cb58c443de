"""From the loop IR to LLVM IR, and through the optimizer."""
