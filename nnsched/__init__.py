"""Run neural networks from asyncio across several devices."""
