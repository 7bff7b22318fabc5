"""A test device that executes gfx942 and gfx950 assembly on the CPU, one 64-lane wave at a time.

Beyond results, it refuses what a card would let pass: an access outside the launch's buffers, a register that is used
before its `s_waitcnt`, and LDS that two waves share without a barrier. `docs/amd-kernels.md` says what it cannot show.

    assembly, kernel, driver   read the text, run its workgroups, and stand in for Triton's driver
    wave, memory               the state that instructions change, with the checks
    operands, numbers          read and write registers, and round as the hardware does
    opcodes                    the table; these fill it: scalar, control, vector, lanes, narrow, matrix, loads, lds
"""
