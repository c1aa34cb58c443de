"""The compiler: jaxpr -> StableHLO -> tensor IR -> loop IR -> LLVM IR -> object code or PTX."""
