"""What every back end needs on the way from a graph to kernels: decompositions, layers and aliasing."""
