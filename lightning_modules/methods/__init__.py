"""The LightningModules that train: HDLD, AdaLabel, the methods that HDLD is compared with, and the judge."""
