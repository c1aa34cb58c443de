"""Views of control-flow equations, the call primitives around them, and jaxpr analyses, rewrites and evaluators."""
