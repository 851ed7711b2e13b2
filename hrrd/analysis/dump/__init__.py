"""Says what every thread of a job was doing at one moment."""
