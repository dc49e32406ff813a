"""`accelerate`, which makes a model's layers call the ops where they are faster than torch."""
