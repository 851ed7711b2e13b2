"""One module for each kernel driver, and the PMU events, sensors and power states that they share."""
