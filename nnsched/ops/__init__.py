"""What each operation means: its signature, output shapes, cost and numpy reference."""
