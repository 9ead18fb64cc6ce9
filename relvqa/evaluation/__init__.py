"""Loading trained runs, and running inference and scoring with them."""
