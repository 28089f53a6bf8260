"""kNN-Chat: building datastores, tuning the mixture, and replying with it."""
