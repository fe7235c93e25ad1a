"""The cost model: how much work an operation is, and how long that takes on a device."""
