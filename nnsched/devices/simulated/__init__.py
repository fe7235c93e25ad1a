"""Devices that give real results behind the limits, delays and faults that a profile describes."""
