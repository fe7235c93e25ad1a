"""For each family of operations, the launches that compute it."""
