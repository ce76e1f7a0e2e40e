"""From programs to raw graphs. `tracer.py` traces a pair, and calls on the front ends that it needs."""
