"""The layers, a family to a file. `treadle.nn` exports them."""
