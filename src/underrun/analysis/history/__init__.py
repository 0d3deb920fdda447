"""What the flight recorder, the stacks and the daemon's samples add to a trace."""
