"""Makes a custom operator, its fake, autograd and autocast out of any `Operator`. `calls.py` is the way in."""
