"""`sample`: many chains adapt one exact kernel together, and then draw with it."""
