"""What runs on each op call: find the config for the shape in the tables, and launch with it."""
