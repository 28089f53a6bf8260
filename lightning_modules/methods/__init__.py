"""The LightningModules: HDLD, the methods that it is compared with, kNN-Chat, and the judge's training."""
