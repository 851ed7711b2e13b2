"""Reading procfs, sysfs and capabilities, under roots that are parameters."""
