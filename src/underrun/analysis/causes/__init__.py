"""One module per cause. Each says which time is its own, and explains the time that it got."""
