"""One module for each file format. `registry` lists them."""
