"""What an admin can change, as transactions that the HTTP routes and the commands both run.

Each change takes an `Actor`, and is recorded in the audit log by the transaction that makes it.
"""
