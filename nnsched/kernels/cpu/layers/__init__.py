"""Convolutions and dense layers: fused with their neighbours, chained, and run band by band."""
