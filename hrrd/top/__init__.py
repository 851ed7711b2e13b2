"""`hrrd top`: a daemon's metrics as rates, and the screen that shows them."""
