"""Reading, tidying, editing and writing graphs."""
