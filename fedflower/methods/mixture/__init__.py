"""The parts of ``gaussian-mixture``: its model, its two kinds of round, and its calibration."""
