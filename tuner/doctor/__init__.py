"""`tuner doctor`: tries each stage of a search on one device."""
