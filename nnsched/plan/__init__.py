"""Pure passes from a graph and the devices' answers to a plan."""
