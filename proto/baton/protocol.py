"""The version of the messages that Baton's processes exchange.

Messages are msgspec Structs, tagged by class name and often encoded by position. So raise the
version whenever a message's name or fields change. A rolling update then runs old and new
processes side by side, each using only peers of its own version.
"""

PROTOCOL_VERSION = 5
