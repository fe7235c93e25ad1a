def skip(runtime, seconds):
    """Moves the clock of the runtime's health on, and then keeps it still."""
    monitor = runtime._health
    now = next(iter(monitor.devices.values())).clock() + seconds
    for health in monitor.devices.values():
        health.clock = lambda: now
    monitor.sweep(monitor.watchdog.timeout)
