"""Each operator as a `Trial` of any size. Values follow the seed, and shapes follow the arguments alone."""
