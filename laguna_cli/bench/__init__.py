"""Runs the measurements of `laguna bench` and prints them."""
