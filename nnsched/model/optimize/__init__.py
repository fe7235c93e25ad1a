"""The one optimiser, for models from any source. `passes.py` says what runs before and after placement."""
