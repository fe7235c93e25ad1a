"""How each family of operations becomes kernel calls. Each module lists its `RULES`."""
