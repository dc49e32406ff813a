"""The backward pass of dense, packed and segment attention."""
