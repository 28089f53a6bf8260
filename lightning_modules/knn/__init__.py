"""kNN-Chat: building datastores, tuning the interpolation, and decoding with it."""
