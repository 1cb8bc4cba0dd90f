"""Derivatives of posterior means, and learning with them."""
