"""What is known of each device, and what happens when one fails, dies or hangs."""
