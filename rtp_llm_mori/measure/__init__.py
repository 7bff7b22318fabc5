"""The measuring core: one way to time, one way to route, and the roofline."""
