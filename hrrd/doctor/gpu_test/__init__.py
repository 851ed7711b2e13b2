"""`hrrd doctor --gpu-test`: confirms hrrd's readings of a real GPU against known busy and idle phases."""
