"""Generates and runs the native kernel of a row-wise region."""
