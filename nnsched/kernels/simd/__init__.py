"""Vector registers for numba, and the compiler and cache behind them."""
