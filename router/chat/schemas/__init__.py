"""Turns JSON schemas, regular expressions and grammars into rules of an llguidance grammar."""
