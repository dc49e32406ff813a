"""Records the Triton launches of any program, and turns each kernel into a template that can be searched."""
