"""Argument parsing. Commands import the rest when they run, so that --help answers at once."""
