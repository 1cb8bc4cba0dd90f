"""Markov transitions, each written for one chain."""
