"""Stored and background responses of the Responses API, in the database.

A response holds only its own turn's items, and names the response before it. Items are JSON arrays
that this package joins without parsing. A transaction locks the account's total before it adds or
removes a response, and before it locks a run.
"""
