"""An account of a service's requests, and one file for each verdict on them."""
