"""Textbook tasks, and our variants of gymnax's."""
