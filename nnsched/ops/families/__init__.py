"""One module per family of operations. Each lists its signatures in `SIGNATURES`."""
