"""MoRI's real intranode kernels, compiled for gfx942 from its wheel's sources and executed on the test device."""
