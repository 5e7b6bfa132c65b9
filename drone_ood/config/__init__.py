"""The typed schema, composition with Hydra, and migration of stored settings."""
