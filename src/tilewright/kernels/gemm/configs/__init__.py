"""The compositions that Tilewright offers on each kind of device, and their cost models."""
