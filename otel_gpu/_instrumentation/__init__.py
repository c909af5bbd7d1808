"""Every change that is made to the traced process, each under a name. `table.py` lists them."""
