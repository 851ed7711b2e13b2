"""AMD's driver, through sysfs."""
