"""What `hrrd archive` does to whole archives: repair and pack."""
