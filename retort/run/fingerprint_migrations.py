from retort.run.migrations.identities import fingerprint_of_identity  # noqa: F401
