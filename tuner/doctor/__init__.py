"""`tuner doctor`: tries each stage of the main job on one device."""
