"""Each module is a subcommand other than `train`, apart from one_shot.py, which supervises several of them."""
