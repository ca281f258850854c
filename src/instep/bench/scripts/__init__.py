"""Scripts that know nothing of instep, so that any launcher can run them."""
