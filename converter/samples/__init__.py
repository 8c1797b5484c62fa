"""Inputs to run a model on, given or generated: for the check, the warm-up and `bench` alike."""
