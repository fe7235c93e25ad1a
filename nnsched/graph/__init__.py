"""Plain data: tensor types, operations with named attributes, and subgraphs."""
