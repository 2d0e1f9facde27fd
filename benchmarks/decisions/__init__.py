"""How much of a model's output the units account for, beside other dictionaries."""
